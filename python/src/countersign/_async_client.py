"""The client for asyncio."""

import asyncio
import functools
import inspect
import math
import ssl
from collections.abc import AsyncIterator, Callable, Collection, Coroutine
from contextlib import AbstractAsyncContextManager, asynccontextmanager, suppress
from typing import Any, ParamSpec, Self, TypeAlias, TypeVar, Unpack, cast

from . import _plans
from ._answers import CountersignError, Decision, Halted, Refused
from ._arguments import Arguments
from ._halts import Halts
from ._http import Call, Gateway, Sockets, Streams
from ._plans import Attempt, Details, Members, Plan

P = ParamSpec("P")
T = TypeVar("T")
AsyncFunction: TypeAlias = Callable[P, Coroutine[Any, Any, T]]

# Watching for a stop takes a connection, which an action that is over by then does without.
WATCH_AFTER_SECONDS = 0.02


class AsyncClient:
    """`Client` for asyncio. An action that loses its authority is also cancelled, and raises `Halted`."""

    def __init__(
        self,
        url: str | None = None,
        credential: str | None = None,
        *,
        timeout: float = 30,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        gateway = Gateway(url, credential, tls, timeout)
        self._streams, self._halts = Streams(gateway), Halts(Sockets(gateway))
        self._timeout = timeout
        # The event loop keeps only weak references to tasks.
        self._tasks: set[asyncio.Task[None]] = set()

    def guard(
        self,
        tool: str,
        *,
        omit: Collection[str] = (),
        wait: float | None = None,
        refused: Callable[[Refused], Any] | None = None,
        record: bool = False,
        **details: Unpack[Details],
    ) -> Callable[[AsyncFunction[P, T]], AsyncFunction[P, T]]:
        """As `Client.guard`, for an `async def`."""
        _plans.require_name(tool)

        def decorate(function: AsyncFunction[P, T]) -> AsyncFunction[P, T]:
            arguments = Arguments(function, omit)
            if not inspect.iscoroutinefunction(function):
                raise TypeError("guard a plain `def` with Client")

            @functools.wraps(function)
            async def guarded(*args: P.args, **kwargs: P.kwargs) -> T:
                attempt = Attempt(tool, arguments.name(args, kwargs), details, wait, record)
                try:
                    async with self._permit(attempt):
                        attempt.result = await function(*args, **kwargs)
                        return cast(T, attempt.result)
                except Refused as refusal:
                    if not refused or attempt.has_begun:
                        raise
                    return cast(T, refused(refusal))

            return guarded

        return decorate

    def permit(
        self, tool: str, parameters: Members | None = None, *, wait: float | None = None, **details: Unpack[Details]
    ) -> AbstractAsyncContextManager[Decision]:
        """As `Client.permit`."""
        return self._permit(Attempt(tool, parameters, details, wait))

    async def ask(
        self, tool: str, parameters: Members | None = None, *, request_id: str | None = None, **details: Unpack[Details]
    ) -> Decision:
        """As `Client.ask`."""
        return await self._run(_plans.ask("/v1/intercept", tool, parameters, request_id, details))

    async def check(self, tool: str, parameters: Members | None = None, **details: Unpack[Details]) -> Decision:
        """As `Client.check`."""
        return await self._run(_plans.ask("/v1/check", tool, parameters, None, details))

    async def wait(self, decision: Decision, seconds: float | None = None) -> Decision:
        """As `Client.wait`."""
        return await self._run(_plans.wait(decision, seconds, self._timeout))

    async def halted(self, decision: Decision, seconds: float = 0) -> str | None:
        """As `Client.halted`."""
        woken, loop = asyncio.Event(), asyncio.get_running_loop()

        def wake() -> None:
            # The loop may have closed.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(woken.set)

        with self._halts.watch(decision, seconds, wake) as watch:
            while pause := watch.pause():
                timer = loop.call_later(pause, woken.set)
                await woken.wait()
                timer.cancel()
                woken.clear()
            return watch.reason

    async def report(self, decision: Decision, *, failure: str | None = None, result: Any = None) -> str:
        """As `Client.report`."""
        return await self._run(_plans.report(decision.request_id, failure, result))

    async def cancel(self, decision: Decision) -> str:
        """As `Client.cancel`."""
        return await self._run(_plans.cancel(decision.request_id))

    async def call(self, method: str, path: str, body: Any = None) -> Any:
        """As `Client.call`."""
        return await self._run(_plans.call(method, path, body))

    async def aclose(self) -> None:
        """Lets the last outcomes be reported, and closes the idle connections."""
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._streams.close()
        self._halts.close()
        await asyncio.sleep(0)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    @asynccontextmanager
    async def _permit(self, attempt: Attempt) -> AsyncIterator[Decision]:
        failure = None
        try:
            decision = await self._run(attempt.authorise(self._timeout))
            async with self._watched(attempt.tool, decision):
                yield decision
        except BaseException as error:
            failure = error
            raise
        finally:
            # A task that is being cancelled must still withdraw its request, or report its outcome.
            await asyncio.shield(self._start(self._run(attempt.conclude(failure, self._halts.patience))))

    @asynccontextmanager
    async def _watched(self, tool: str, decision: Decision) -> AsyncIterator[None]:
        """Cancels the block when its action must halt."""
        scope, reason = asyncio.timeout(None), None

        async def watch() -> None:
            nonlocal reason
            if decision.raw["executionBudget"]["interruptible"]:
                await asyncio.sleep(WATCH_AFTER_SECONDS)
                try:
                    reason = await self.halted(decision, math.inf)
                except Exception as error:
                    reason = f"a stop could not be heard: {error!r}"
                scope.reschedule(0)

        watcher = self._start(watch())
        try:
            async with scope:
                yield
        except TimeoutError:
            if not scope.expired():
                raise
            raise Halted(f"{tool} was halted: {reason}") from None
        finally:
            watcher.cancel()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    async def _run(self, plan: Plan[T]) -> T:
        try:
            step = next(plan)
            while True:
                try:
                    reply = await (self._streams.send(step) if isinstance(step, Call) else asyncio.sleep(step))
                except CountersignError as error:
                    step = plan.throw(error)
                else:
                    step = plan.send(reply)
        except StopIteration as end:
            return cast(T, end.value)
