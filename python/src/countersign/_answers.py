"""What the gateway can say."""

from dataclasses import dataclass, field
from typing import Any, Literal, Self


@dataclass(frozen=True, slots=True)
class Decision:
    """The gate's answer to one request."""

    verdict: Literal["ALLOW", "BLOCK", "ESCALATE", "DEFER"]
    request_id: str
    tier: int
    rule: str
    """The stable name of the check that decided."""
    reason: str
    """The grounds in words, for a person or a model."""
    approval_id: str | None
    retry_after: float | None
    """With DEFER: the seconds to wait before asking again."""
    repeat: bool
    """The request's id was used before, so an ALLOW is no second permission."""
    raw: dict[str, Any] = field(repr=False, compare=False)
    """The PolicyDecision as it came, with its budget and its place in the ledger."""

    @property
    def allowed(self) -> bool:
        return self.verdict == "ALLOW" and not self.repeat

    def __bool__(self) -> bool:
        # Otherwise `if gate.ask(...)` would take a refusal for a yes.
        return self.allowed

    @classmethod
    def read(cls, raw: Any) -> Self:
        try:
            rationale, retry_after_ms = raw["rationale"], raw.get("retryAfter_ms")
            return cls(
                verdict=raw["decision"],
                request_id=raw["requestId"],
                tier=raw["tier"],
                rule=rationale["matchedRule"],
                reason=rationale.get("message") or rationale["escalationReason"] or rationale["matchedRule"],
                approval_id=raw.get("approvalId"),
                retry_after=None if retry_after_ms is None else retry_after_ms / 1000,
                repeat=raw.get("repeat", False),
                raw=raw,
            )
        except (KeyError, TypeError) as error:
            raise Unreachable("what answered gave no decision; is the URL a Countersign gateway's?") from error


class CountersignError(Exception):
    """The base of this package's errors."""


class Refused(CountersignError):
    """The gate did not allow the action, which has not run."""

    def __init__(self, tool: str, decision: Decision) -> None:
        super().__init__(tool, decision)
        self.tool = tool
        self.decision = decision

    def __str__(self) -> str:
        prefix = "nobody approved it in time: " if self.decision.verdict == "ESCALATE" else ""
        return f"{self.tool} was not run: {prefix}{self.decision.reason}"


class Halted(CountersignError):
    """The action lost its authority while it ran, and was cancelled part of the way through."""


class Problem(CountersignError):
    """The gateway could not take the call (RFC 9457)."""

    def __init__(self, status: int, code: str, detail: str) -> None:
        super().__init__(status, code, detail)
        self.status = status
        self.code = code
        self.detail = detail

    def __str__(self) -> str:
        return self.detail


class Unreachable(CountersignError):
    """No answer came from a gateway."""


def is_passing(error: Exception) -> bool:
    """Whether the same call may succeed in a moment."""
    return isinstance(error, Unreachable) or (
        isinstance(error, Problem) and error.code in ("unavailable", "too_many", "superseded")
    )
