"""Every conversation with the gateway, written once for both clients.

A plan is a generator. It yields a call to make or a number of seconds to pause, and is sent the reply or thrown the
error.
"""

import logging
import math
import secrets
import time
from collections.abc import Callable, Generator, Mapping
from typing import Any, TypeAlias, TypedDict, TypeVar

from ._answers import CountersignError, Decision, Problem, Refused, Unreachable, is_passing
from ._arguments import encode
from ._http import Call, request_path

T = TypeVar("T")
Plan: TypeAlias = Generator[Call | float, Any, T]
Members: TypeAlias = Mapping[str, Any]

# Proxies cut a request that is silent for a minute.
POLL_SECONDS = 25.0
RETRY_SECONDS = 0.25

log = logging.getLogger("countersign")


class Details(TypedDict, total=False):
    """What a request may say besides its tool and parameters."""

    context: Members | Callable[[], Members]
    """SINT's `contextSnapshot`, or a function that gives the present one."""
    impact: Members
    """SINT's `estimatedPhysicalImpact`."""


def require_name(tool: object) -> None:
    if not isinstance(tool, str):
        raise TypeError('name the tool, as in `@gate.guard("files.write")`')


def call(method: str, path: str, body: Any) -> Plan[Any]:
    return (yield Call(method, path, b"" if body is None else encode(body)))


def ask(path: str, tool: str, parameters: Members | None, request_id: str | None, details: Details) -> Plan[Decision]:
    return _ask(path, _action(tool, parameters, details), request_id or secrets.token_hex(16), details)


def _action(tool: str, parameters: Members | None, details: Details) -> bytes:
    if unknown := details.keys() - Details.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {', '.join(sorted(unknown))}")
    return encode({"toolName": tool, "parameters": parameters or {}, "estimatedPhysicalImpact": details.get("impact")})


def _ask(path: str, action: bytes, request_id: str, details: Details) -> Plan[Decision]:
    context = details.get("context")
    rest = encode({"requestId": request_id, "contextSnapshot": context() if callable(context) else context})
    return Decision.read((yield Call("POST", path, b'{"requestedAction":%s,%s' % (action, rest[1:]))))


def wait(decision: Decision, seconds: float | None, outage: float) -> Plan[Decision]:
    """A request that waits outlasts a restart of the gateway, so this does too, for `outage` seconds."""
    deadline, failing_since = time.monotonic() + (math.inf if seconds is None else seconds), math.inf
    is_repeat = decision.repeat
    while decision.verdict == "ESCALATE":
        held = max(0.0, min(POLL_SECONDS, deadline - time.monotonic()))
        try:
            status = yield Call("GET", f"{request_path(decision.request_id)}?wait={held:.3f}", held=held)
            decision, failing_since = Decision.read({**status["decision"], "repeat": is_repeat}), math.inf
        except (Unreachable, Problem) as error:
            now = time.monotonic()
            failing_since = min(failing_since, now)
            if not is_passing(error) or now >= min(deadline, failing_since + outage):
                raise
            yield RETRY_SECONDS
        if time.monotonic() >= deadline:
            break
    return decision


def report(request_id: str, failure: str | None, result: Any, patience: float | None = None) -> Plan[str]:
    outcome = {"status": "completed" if failure is None else "failed", "message": failure, "result": result}
    return str((yield Call("POST", f"{request_path(request_id)}/outcome", encode(outcome), patience=patience))["state"])


def cancel(request_id: str) -> Plan[str]:
    return str((yield Call("POST", f"{request_path(request_id)}/cancel"))["state"])


class Attempt:
    """One guarded action, from asking to its outcome."""

    def __init__(
        self, tool: str, parameters: Members | None, details: Details, wait: float | None, record: bool = False
    ) -> None:
        self.tool = tool
        self.result: Any = None
        self.has_begun = False
        self._parameters, self._details, self._wait, self._record = parameters, details, wait, record
        # The request that the gateway may be holding open.
        self._open: str | None = None
        self._may_move = False

    def authorise(self, patience: float) -> Plan[Decision]:
        """Returns only with an ALLOW. `patience` bounds the time spent on DEFERs, and on an outage."""
        action, deadline = _action(self.tool, self._parameters, self._details), time.monotonic() + patience
        while True:
            self._open = secrets.token_hex(16)
            try:
                decision = yield from _ask("/v1/intercept", action, self._open, self._details)
            except Exception:
                self._open = None
                raise
            if decision.retry_after is None or time.monotonic() + decision.retry_after > deadline:
                break
            self._open = None
            yield decision.retry_after
        decision = yield from wait(decision, self._wait, patience)
        if decision.verdict in ("BLOCK", "DEFER"):
            self._open = None
        if not decision.allowed:
            raise Refused(self.tool, decision)
        self._may_move = bool(decision.raw.get("physical"))
        if action != _action(self.tool, self._parameters, self._details):
            raise CountersignError(f"{self.tool} was not run: its arguments changed after the gate had seen them")
        self.has_begun = True
        return decision

    def conclude(self, error: BaseException | None, patience: float | None) -> Plan[None]:
        """Raises nothing, since that would take the place of the action's own result or error."""
        if not self._open:
            return
        try:
            if not self.has_begun:
                yield from cancel(self._open)
                # Without an outcome, operators would be told that it may still be moving.
                if self._may_move:
                    yield from report(self._open, "it was never started", None)
            elif error is not None:
                yield from report(
                    self._open, type(error).__name__ + (f": {error}" if self._record else ""), None, patience
                )
            else:
                yield from self._complete(self._open, patience)
        except CountersignError as fault:
            log.warning("the gateway was not told how %s ended: %s", self.tool, fault)

    def _complete(self, request_id: str, patience: float | None) -> Plan[None]:
        if self._record:
            try:
                yield from report(request_id, None, self.result, patience)
                return
            except (TypeError, ValueError, Problem) as fault:
                log.warning("the result of %s is not recorded: %s", self.tool, fault)
        yield from report(request_id, None, None, patience)
