"""How soon a stop is answered and heard, and a bystander served, while one agent or operator does its worst.

Run it as `bench/run stops`. Each load gets a new gateway, with its ledger under `target`, on a real disk. The full disk
is a small tmpfs, which takes root. Times are milliseconds, as p50, p99 and worst; `never` is a refusal, a broken
connection, or no answer in 5 s. A `!` marks a p99 over its target, or a single `never`.
"""

import argparse
import asyncio
import contextlib
import http.client
import json
import math
import os
import resource
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import AsyncIterator, Iterator
from pathlib import Path
from urllib.parse import urlsplit

from bench.load import sync_time_us
from bench.pressure import BROKEN, FORK, RAMP_SECONDS, Line, forked, message, pressing
from bench.stop_loads import LOADS, Load, Site, asking
from checks.harness import ROOT, Gateway

ANSWERED, HEARD, SMALL, LARGE = "Stop answered", "Stop heard", "Small decision", "100 KB decision"
TARGETS_MS = {ANSWERED: 50, HEARD: 100, SMALL: 100, LARGE: 100}

PATIENCE = 5
PAUSE = 0.02
# Lets the load's first requests reach the gateway.
SETTLE = 0.3
PREPARE_SECONDS = 300
MEMORY_LIMIT_MB = 6 * 1024


class Refusal(Exception):
    pass


class Victim:
    """An agent with running work, which follows its stream of halts."""

    def __init__(self, gateway: Gateway, number: int) -> None:
        issued = gateway.issue(f"victim{number}")
        self.credential, self.did = issued["credential"], issued["token"]["agentDID"]
        self.line, self.unread = Line(port_of(gateway)), b""

    async def hears(self, stopped: bool) -> None:
        if not self.line.writer:
            await self.line.send(message("GET /v1/halts", self.credential))
            self.unread = b""
            require(await self.line.head())
        while True:
            if not (chunk := await self.line.chunk()):
                raise EOFError
            *lines, self.unread = (self.unread + chunk).split(b"\n")
            frames = [json.loads(line.removeprefix(b"data:")) for line in lines if line.startswith(b"data:")]
            if any(bool(frame["stop"]) == stopped for frame in frames):
                return


class Probes:
    """An operator who stops and clears a victim, and two bystanders who ask. None waits for another."""

    def __init__(self, gateway: Gateway, load: Load, seconds: float) -> None:
        self.port, self.admin, self.seconds = port_of(gateway), gateway.admin().credential, seconds
        self.times: dict[str, list[float]] = {name: [] for name in TARGETS_MS}
        self.errors = Counter[str]()
        # A full disk rightly defers decisions and refuses to clear, so there each stop needs a victim of its own.
        self.disk_is_full = load.fills_disk
        self.victims = [Victim(gateway, number) for number in range(int(seconds / PAUSE) + 1 if load.fills_disk else 1)]
        self.requests = {
            name: asking(gateway.issue(f"bystander{size}")["credential"], {"text": "y" * size}, "files.read")
            for name, size in ((SMALL, 20), (LARGE, 100_000))
        }

    @contextlib.asynccontextmanager
    async def attempt(self, name: str, line: Line, started: float | None = None) -> AsyncIterator[None]:
        """Counts what goes wrong in the block. With `started`, its end is a sample."""
        try:
            async with asyncio.timeout(PATIENCE):
                yield
            ended = time.perf_counter()
        except (*BROKEN, Refusal) as error:
            fault = (
                str(error) if isinstance(error, Refusal) else "timed out" if isinstance(error, TimeoutError) else "cut"
            )
            self.errors[f"{name.lower()}: {fault}"] += 1
            line.close()
            ended = math.inf
        if started is not None:
            self.times[name].append((ended - started) * 1000)

    async def follow(self, victim: Victim) -> None:
        async with self.attempt("Stream", victim.line):
            await victim.hears(stopped=False)

    async def stop(self, victim: Victim) -> None:
        started = time.perf_counter()

        async def hear() -> None:
            async with self.attempt(HEARD, victim.line, started):
                if not victim.line.writer:
                    raise Refusal("no stream")
                await victim.hears(stopped=True)

        hearing = asyncio.create_task(hear())
        with Line(self.port) as line:
            async with self.attempt(ANSWERED, line, started):
                require((await line.call(message("POST /v1/estop", self.admin, {"agentDID": victim.did})))[0])
            await hearing
            if self.disk_is_full:
                victim.line.close()
                self.victims.append(self.victims.pop(0))
            else:
                async with self.attempt("Clear", line):
                    require((await line.call(message("POST /v1/estop/clear", self.admin, {"agentDID": victim.did})))[0])

    async def keep_stopping(self, until: float) -> None:
        while True:
            await self.stop(self.victims[0])
            if time.monotonic() + PAUSE > until:
                return
            await self.follow(self.victims[0])
            await asyncio.sleep(PAUSE)

    async def keep_asking(self, name: str, until: float) -> None:
        with Line(self.port) as line:
            while time.monotonic() < until:
                async with self.attempt(name, line, time.perf_counter()):
                    status, reply = await line.call(self.requests[name])
                    require(status)
                    if (verdict := json.loads(reply)["decision"]) != "ALLOW" and not self.disk_is_full:
                        raise Refusal(verdict)
                await asyncio.sleep(PAUSE)

    async def run(self) -> None:
        await asyncio.sleep(SETTLE)
        until = time.monotonic() + self.seconds
        await asyncio.gather(self.keep_stopping(until), *(self.keep_asking(name, until) for name in self.requests))
        self.victims[0].line.close()


def require(status: int) -> None:
    if status >= 300:
        raise Refusal(status)


def port_of(gateway: Gateway) -> int:
    return urlsplit(gateway.url).port or 0


@contextlib.contextmanager
def small_disk(folder: Path) -> Iterator[None]:
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", folder], check=False).returncode:
        raise RuntimeError("mounting a small disk takes root")
    try:
        yield
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder: Path) -> None:
    with open(folder / "filler", "wb", buffering=0) as filler, contextlib.suppress(OSError):
        while filler.write(bytes(1 << 16)):
            pass


class Memory:
    """The gateway's peak, as seen by a process that kills it past the limit."""

    def __init__(self, gateway: Gateway) -> None:
        self.gateway, self.peak_mb = gateway, FORK.RawValue("d", 0.0)

    def watch(self) -> None:
        with contextlib.suppress(OSError, StopIteration):
            while self.peak_mb.value <= MEMORY_LIMIT_MB:
                time.sleep(0.02)
                self.peak_mb.value = self.gateway.memory_mb("VmHWM")
            os.kill(self.gateway.pid, signal.SIGKILL)


def cell(times: list[float], target: float) -> str:
    ranked = sorted(times) or [math.inf]
    p50, p99, worst = (ranked[math.ceil(share * len(ranked)) - 1] for share in (0.5, 0.99, 1))
    figures = ("never" if math.isinf(each) else f"{each:.{0 if each >= 100 else 1}f}" for each in (p50, p99, worst))
    return "".join(f"{figure:>6}" for figure in figures) + (" ! " if p99 >= target or math.isinf(worst) else "   ")


def tally(counts: Counter[str]) -> str:
    return ", ".join(f"{what} ({count:,})" for what, count in counts.most_common())


def measure(name: str, load: Load, scratch: Path, seconds: float) -> bool:
    """Prints the load's rows. Returns whether it met every target."""
    with contextlib.ExitStack() as stack:
        if load.fills_disk:
            stack.enter_context(small_disk(scratch))
        prefix = ["prlimit", f"--nofile={load.file_limit}"] if load.file_limit else []
        gateway = Gateway(scratch / "data", load.config, profile="release", prefix=prefix)
        stack.callback(gateway.stop, signal.SIGKILL)
        # The last round of the operator's can begin late, and wait in vain three times.
        lasting = SETTLE + seconds + 3 * PATIENCE + 1
        site, memory = Site(gateway, scratch, stack, PREPARE_SECONDS + RAMP_SECONDS + lasting), Memory(gateway)
        stack.enter_context(forked(memory.watch, site.seconds))
        probes, presses = Probes(gateway, load, seconds), load.prepare(site)
        if load.fills_disk:
            fill(scratch)
        runner = stack.enter_context(asyncio.Runner())
        # The work runs before the load does.
        runner.run(probes.follow(probes.victims[0]))
        with pressing(port_of(gateway), presses, lasting) as answers:
            runner.run(probes.run())
        if (peak_mb := memory.peak_mb.value) > MEMORY_LIMIT_MB:
            probes.errors[f"the gateway was killed past {MEMORY_LIMIT_MB:,} MB"] += 1
        elif (status := gateway.process.poll()) is not None:
            probes.errors[f"the gateway exited with status {status}"] += 1

    cells = "".join(cell(probes.times[column], target) for column, target in TARGETS_MS.items())
    print(f"{name:23}{cells}{len(probes.times[ANSWERED]):6}{peak_mb:9,.0f}")
    for label, words in (
        ("load", "; ".join(filter(None, [tally(answers), *site.notes]))),
        ("ERRORS", tally(probes.errors)),
    ):
        if words:
            print(f"    {label}: {words}")
    return "!" not in cells and not probes.errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=5, help="how long to measure under each load")
    parser.add_argument("--only", nargs="+", action="extend", choices=LOADS, metavar="NAME", help=", ".join(LOADS))
    options = parser.parse_args()
    # So that the gateway and the small disk go too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
        print(f"A sync of this disk takes {sync_time_us(Path(scratch)):.0f} µs; a process may open {files:,} files.")
    print(" " * 23 + "".join(f"{column:>18}   " for column in TARGETS_MS).rstrip())
    print(f"{'Load':23}{'   p50   p99 worst   ' * len(TARGETS_MS)} Stops  Peak MB")
    print("(target)".ljust(23) + "".join(f"{target:12}".ljust(21) for target in TARGETS_MS.values()).rstrip())
    missed, not_run = [], []
    for name in options.only or LOADS:
        with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
            try:
                if not measure(name, LOADS[name], Path(scratch), options.seconds):
                    missed.append(name)
            except (RuntimeError, OSError, http.client.HTTPException) as error:
                print(f"{name:23}could not be set up: {str(error)[:300]}")
                not_run.append(name)
    print(f"Missed a target: {', '.join(missed) or 'no load'}")
    if not_run:
        print(f"Not run: {', '.join(not_run)}")


if __name__ == "__main__":
    main()
