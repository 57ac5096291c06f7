"""Raw HTTP on many connections at once, from processes that end by themselves."""

import asyncio
import contextlib
import itertools
import json
import multiprocessing
import os
import re
import signal
import socket
import struct
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection as Pipe
from typing import Any, Self

# A forked process inherits closures and large bodies. The parent has no threads.
FORK = multiprocessing.get_context("fork")

KEPT_BYTES = 1 << 16
RAMP_SECONDS = 10
RETRY_SECONDS = 0.05
BROKEN = (OSError, EOFError)


def encode(value: Any) -> bytes:
    return value if isinstance(value, bytes) else json.dumps(value, separators=(",", ":")).encode()


def message(target: str, credential: str | None = None, body: Any = b"", *headers: str) -> bytes:
    """A whole request. `target` is the method and the path."""
    content = encode(body)
    lines = [f"{target} HTTP/1.1", "Host: localhost", f"Content-Length: {len(content)}", *headers]
    lines += [f"Authorization: Bearer {credential}"] if credential else []
    return "\r\n".join([*lines, "", ""]).encode() + content


class Line:
    """A connection to a loopback port, which is opened when it is needed."""

    def __init__(self, port: int) -> None:
        self.port = port
        self.writer: asyncio.StreamWriter | None = None

    async def send(self, request: bytes) -> None:
        if not self.writer:
            self.reader, self.writer = await asyncio.open_connection("127.0.0.1", self.port, limit=1 << 20)
            # Or closed connections would use up the ports.
            self.writer.get_extra_info("socket").setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
            )
        self.writer.write(request)

    async def head(self) -> int:
        """The next reply's status."""
        self.fields = (await self.reader.readuntil(b"\r\n\r\n")).lower()
        return int(self.fields[9:12])

    async def pieces(self, size: int) -> bytes:
        kept = await self.reader.readexactly(min(size, KEPT_BYTES))
        for start in range(KEPT_BYTES, size, 1 << 20):
            await self.reader.readexactly(min(size - start, 1 << 20))
        return kept

    async def chunk(self) -> bytes:
        """Empty at the body's end."""
        kept = await self.pieces(int(await self.reader.readuntil(b"\r\n"), 16))
        await self.reader.readexactly(2)
        return kept

    async def body(self) -> bytes:
        """Reads all of it, and gives its start."""
        if length := re.search(rb"\ncontent-length: *(\d+)", self.fields):
            kept = await self.pieces(int(length[1]))
        else:
            kept = b""
            while b"chunked" in self.fields and (chunk := await self.chunk()):
                kept = kept or chunk
        if b"\nconnection: close" in self.fields:
            self.close()
        return kept

    async def call(self, request: bytes) -> tuple[int, bytes]:
        await self.send(request)
        return await self.head(), await self.body()

    def close(self) -> None:
        if self.writer:
            self.writer.transport.abort()
        self.writer = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


@dataclass
class Press:
    """Each connection sends a request, reads the reply or waits for ever, and starts again whatever came of it."""

    # Or a function of a number that is new each time, and of that connection's last reply.
    request: bytes | Callable[[int, bytes], bytes]
    connections: int = 1
    pause: float = 0

    async def run(self, port: int, parent: Pipe, seconds: float) -> None:
        """Says when it is under way. When the parent speaks, or after `seconds`, it says what answers it got."""
        answers, numbers, tried = Counter[str](), itertools.count(), set[int]()

        async def keep_up(index: int) -> None:
            line, reply = Line(port), b""
            while True:
                try:
                    await line.send(self.request(next(numbers), reply) if callable(self.request) else self.request)
                    tried.add(index)
                    answers["sent"] += 1
                    status, reply = await line.head(), await line.body()
                    verdict = re.search(rb'"decision":"(\w+)"', reply[:2000])
                    answers[verdict[1].decode() if verdict and status == 200 else str(status)] += 1
                    await asyncio.sleep(self.pause)
                except BROKEN:
                    tried.add(index)
                    answers["cut"] += 1
                    line.close()
                    await asyncio.sleep(RETRY_SECONDS)

        started, tasks = time.monotonic(), []
        for index in range(self.connections):
            tasks.append(asyncio.create_task(keep_up(index)))
            if index % 20 == 19:
                await asyncio.sleep(0.002)
        while len(tried) < self.connections and time.monotonic() < started + RAMP_SECONDS:
            await asyncio.sleep(0.02)
        parent.send(None)
        while not parent.poll() and time.monotonic() < started + seconds:
            await asyncio.sleep(0.05)
        answers.update(f"load failed: {task.exception()!r}" for task in tasks if task.done())
        parent.send(answers)
        # Thousands of tasks take long to cancel.
        os._exit(0)


@contextlib.contextmanager
def forked(work: Callable[[], object], seconds: float) -> Iterator[None]:
    """Runs `work` in a process that ends with the block, or after `seconds` if this one has died."""

    def bounded() -> None:
        signal.alarm(int(seconds) + 1)
        work()

    process = FORK.Process(target=bounded, daemon=True)
    process.start()
    try:
        yield
    finally:
        process.kill()
        process.join()


@contextlib.contextmanager
def pressing(port: int, presses: list[Press], seconds: float) -> Iterator[Counter[str]]:
    """Keeps up each press, in a process of its own, for up to `seconds`. Afterwards the counter has their answers."""
    answers, pipes, bound = Counter[str](), [], RAMP_SECONDS + seconds
    with contextlib.ExitStack() as stack:
        for press in presses:
            near, far = (stack.enter_context(end) for end in FORK.Pipe())
            pipes.append(near)

            def work(press: Press = press, far: Pipe = far) -> None:
                asyncio.run(press.run(port, far, bound))

            stack.enter_context(forked(work, bound + 10))
        for pipe in pipes:
            if not pipe.poll(bound):
                raise RuntimeError("the load did not start")
            pipe.recv()
        yield answers
        for pipe in pipes:
            pipe.send(None)
        for pipe in pipes:
            answers.update(pipe.recv() if pipe.poll(10) else ["load failed: no report"])
