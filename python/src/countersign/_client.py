"""The blocking client."""

import functools
import inspect
import ssl
import threading
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, ParamSpec, Self, TypeVar, Unpack, cast

from . import _plans
from ._answers import CountersignError, Decision, Refused
from ._arguments import Arguments
from ._halts import Halts
from ._http import Call, Gateway, Sockets
from ._plans import Attempt, Details, Members, Plan

P = ParamSpec("P")
T = TypeVar("T")


class Client:
    """One agent's way to the gateway. Threads may share it.

    `url` and `credential` default to COUNTERSIGN_URL and COUNTERSIGN_CREDENTIAL. `timeout` is the seconds that the
    gateway may stay silent, be away, or keep deferring.
    """

    def __init__(
        self,
        url: str | None = None,
        credential: str | None = None,
        *,
        timeout: float = 30,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        self._sockets = Sockets(Gateway(url, credential, tls, timeout))
        self._halts = Halts(self._sockets)
        self._timeout = timeout

    def guard(
        self,
        tool: str,
        *,
        omit: Collection[str] = (),
        wait: float | None = None,
        refused: Callable[[Refused], Any] | None = None,
        record: bool = False,
        **details: Unpack[Details],
    ) -> Callable[[Callable[P, T]], Callable[P, T]]:
        """Runs each call of a function under a `permit`, with its arguments, less `omit`, as the parameters.

        `refused` gives a value to return in place of raising `Refused`. With `record`, the function's result or its
        error's message goes into the ledger.
        """
        _plans.require_name(tool)

        def decorate(function: Callable[P, T]) -> Callable[P, T]:
            if inspect.iscoroutinefunction(function):
                raise TypeError("guard an `async def` with AsyncClient")
            arguments = Arguments(function, omit)

            @functools.wraps(function)
            def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
                attempt = Attempt(tool, arguments.name(args, kwargs), details, wait, record)
                try:
                    with self._permit(attempt):
                        attempt.result = result = function(*args, **kwargs)
                        return result
                except Refused as refusal:
                    if not refused or attempt.has_begun:
                        raise
                    return cast(T, refused(refusal))

            return guarded

        return decorate

    def permit(
        self, tool: str, parameters: Members | None = None, *, wait: float | None = None, **details: Unpack[Details]
    ) -> AbstractContextManager[Decision]:
        """Enters the block only once the gate allows it, and reports how the block ended. Else raises `Refused`.

        It waits for a person for `wait` seconds, or by default until the gateway gives up.
        """
        return self._permit(Attempt(tool, parameters, details, wait))

    def ask(
        self, tool: str, parameters: Members | None = None, *, request_id: str | None = None, **details: Unpack[Details]
    ) -> Decision:
        """The gate's first answer, which is on the record."""
        return self._run(_plans.ask("/v1/intercept", tool, parameters, request_id, details))

    def check(self, tool: str, parameters: Members | None = None, **details: Unpack[Details]) -> Decision:
        """What the gate would say. Nothing is recorded or granted."""
        return self._run(_plans.ask("/v1/check", tool, parameters, None, details))

    def wait(self, decision: Decision, seconds: float | None = None) -> Decision:
        """What people make of an ESCALATE, which it still is if `seconds` pass first. Any other comes straight back."""
        return self._run(_plans.wait(decision, seconds, self._timeout))

    def halted(self, decision: Decision, seconds: float = 0) -> str | None:
        """Why an allowed action must end now, if it must. It watches for `seconds`."""
        woken = threading.Event()
        with self._halts.watch(decision, seconds, woken.set) as watch:
            while pause := watch.pause():
                woken.wait(pause)
                woken.clear()
            return watch.reason

    def report(self, decision: Decision, *, failure: str | None = None, result: Any = None) -> str:
        """Records that an allowed action completed, or how it failed. Returns the request's state."""
        return self._run(_plans.report(decision.request_id, failure, result))

    def cancel(self, decision: Decision) -> str:
        """Withdraws a request that waits or runs. Returns its state."""
        return self._run(_plans.cancel(decision.request_id))

    def call(self, method: str, path: str, body: Any = None) -> Any:
        """Any other call of the HTTP API that does not stream."""
        return self._run(_plans.call(method, path, body))

    def close(self) -> None:
        """Closes the idle connections."""
        self._halts.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _permit(self, attempt: Attempt) -> Iterator[Decision]:
        try:
            yield self._run(attempt.authorise(self._timeout))
        except BaseException as error:
            self._run(attempt.conclude(error, self._halts.patience))
            raise
        self._run(attempt.conclude(None, self._halts.patience))

    def _run(self, plan: Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                try:
                    reply = self._perform(step)
                except CountersignError as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(reply)
        except StopIteration as end:
            return cast(T, end.value)

    def _perform(self, step: Call | float) -> Any:
        if isinstance(step, Call):
            return self._sockets.send(step)
        time.sleep(step)
