"""The gateway's stream of halts, which one thread follows for all of a client's running actions."""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._answers import CountersignError, Decision, is_passing
from ._http import Call, Sockets, request_path

# The gateway speaks ten times a second. After this much silence a stop could have been missed, and an action halts.
# One that is not physical gets long enough for the gateway to restart.
SILENCE_FOR_MOTION, SILENCE = 0.5, 3.0
RETRY_SECONDS = 0.1
WHILE_LOST_SECONDS = 1.0

# The stream stays open this long after the last action, for the next.
LINGER_SECONDS = 5.0


class Watch:
    """One action, for as long as somebody waits to hear that it must halt."""

    def __init__(self, follower: "_Follower", decision: Decision, seconds: float, wake: Callable[[], object]) -> None:
        self.request_id = decision.request_id
        self.is_interruptible = bool(decision.raw["executionBudget"]["interruptible"])
        self.is_physical = bool(decision.raw.get("physical"))
        self.reason: str | None = None
        # Whether it has ever been found to be allowed, and whether its end may have been missed since.
        self.is_known, self.needs_check = False, True
        self._follower, self._wake = follower, wake
        self._began = time.monotonic()
        self._until, self._deadline = self._began + seconds, math.inf

    def pause(self) -> float:
        """For how long to wait for a wake-up. Zero once there is a reason, or the watch is over."""
        now = time.monotonic()
        if not self.is_interruptible:
            return max(0, min(SILENCE, self._until - now))
        silence_ends = max(self._began, self._follower.heard_at) + (SILENCE_FOR_MOTION if self.is_physical else SILENCE)
        if now > self._deadline:
            self.halt("its time budget has run out")
        elif now >= silence_ends:
            self._follower.lost_until = now + LINGER_SECONDS
            self.halt(self._follower.loss)
        if self.reason or (self.is_known and now >= self._until):
            return 0
        return max(0.001, min(silence_ends, self._deadline, self._until if self.is_known else math.inf) - now)

    def halt(self, reason: str) -> None:
        self.reason = self.reason or reason
        self._wake()

    def go_on(self, budget: float | None) -> None:
        if budget is not None:
            self._deadline = time.monotonic() + budget
        self.is_known = True
        self._wake()


class Halts:
    def __init__(self, sockets: Sockets) -> None:
        self._sockets = sockets
        self._follower = _Follower(sockets)

    @contextmanager
    def watch(self, decision: Decision, seconds: float, wake: Callable[[], object]) -> Iterator[Watch]:
        """`wake` is called, from any thread, whenever the watch's `pause` may have changed."""
        # A child process has none of its parent's threads.
        if self._follower.process != os.getpid():
            self._follower = _Follower(self._sockets)
        follower = self._follower
        watch = Watch(follower, decision, seconds, wake)
        if watch.is_interruptible:
            follower.add(watch)
        try:
            yield watch
        finally:
            follower.remove(watch)

    @property
    def patience(self) -> float | None:
        """For an outcome: whoever is to hear of a halt waits only briefly for a gateway that is lost."""
        return WHILE_LOST_SECONDS if time.monotonic() < self._follower.lost_until else None

    def close(self) -> None:
        self._follower.needed_at = -math.inf
        self._sockets.close()


class _Follower:
    """Rechecks have a thread of their own, since a gateway with a stalled disk still tells of a stop."""

    def __init__(self, sockets: Sockets) -> None:
        self.process = os.getpid()
        self.heard_at = self.needed_at = self.lost_until = -math.inf
        self.loss = "the gateway is lost: it has fallen silent"
        self._sockets = sockets
        self._watches: set[Watch] = set()
        self._duties: set[Callable[[], None]] = set()
        self._changed = threading.Condition()

    def add(self, watch: Watch) -> None:
        with self._changed:
            self._watches.add(watch)
            for duty in {self._listen, self._recheck} - self._duties:
                threading.Thread(target=self._serve, args=(duty,), name="countersign-halts", daemon=True).start()
                self._duties.add(duty)
            self._changed.notify()

    def remove(self, watch: Watch) -> None:
        with self._changed:
            self._watches.discard(watch)
            self.needed_at = time.monotonic()

    def _is_needed(self) -> bool:
        return bool(self._watches) or time.monotonic() < self.needed_at + LINGER_SECONDS

    def _serve(self, duty: Callable[[], None]) -> None:
        while True:
            with self._changed:
                if not self._is_needed():
                    self._duties.remove(duty)
                    return self._sockets.close()
            duty()

    def _listen(self) -> None:
        try:
            for message in self._sockets.events(Call("GET", "/v1/halts"), SILENCE_FOR_MOTION):
                self._hear(message)
                if not self._is_needed():
                    return
        except Exception as error:
            self.loss, self.lost_until = f"the gateway is lost: {error}", time.monotonic() + LINGER_SECONDS
            with self._changed:
                for watch in self._watches:
                    if watch.is_physical or not is_passing(error):
                        watch.halt(self.loss)
            time.sleep(RETRY_SECONDS)

    def _hear(self, message: dict[str, Any]) -> None:
        bar, stalled = message["stop"] or message["ended"], message["stalled"]
        ended = {one["requestId"]: one["reason"] for one in message["halted"]}
        with self._changed:
            self.heard_at, self.loss = time.monotonic(), "the gateway is lost: it has fallen silent"
            self.lost_until = -math.inf
            for watch in self._watches:
                if reason := bar or ended.get(watch.request_id) or (watch.is_physical and stalled):
                    watch.halt(reason)
                elif stalled and not watch.is_known:
                    watch.go_on(None)
                watch.needs_check |= message["missed"]
            if message["missed"]:
                self._changed.notify()

    def _recheck(self) -> None:
        with self._changed:
            if not (due := [watch for watch in self._watches if watch.needs_check and not watch.reason]):
                self._changed.wait(1)
        for watch in due:
            watch.needs_check = False
            try:
                clearance = self._sockets.send(Call("POST", f"{request_path(watch.request_id)}/recheck", b"{}"))
                objection, budget = clearance["objection"], clearance["budget_ms"] / 1000
            except (CountersignError, KeyError, TypeError) as error:
                if is_passing(error) and not watch.is_physical:
                    watch.needs_check = True
                    return time.sleep(RETRY_SECONDS)
                objection, budget = f"a stop could not be heard: {error}", 0
            if objection:
                watch.halt(objection)
            else:
                watch.go_on(budget)
