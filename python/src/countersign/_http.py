"""HTTP/1.1 to one gateway, over kept connections: blocking, and on asyncio."""

import asyncio
import ipaddress
import json
import os
import re
import socket
import ssl
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Generic, TypeVar
from urllib.parse import quote, urlsplit

import httptools

from ._answers import Problem, Unreachable

DEFAULT_URL = "http://127.0.0.1:3100"

# Under the gateway's own limit on idle connections.
IDLE_SECONDS = 15
CHUNK_BYTES = 65536

_VISIBLE = re.compile(r"[!-~]+")
_FAULTS = (OSError, httptools.HttpParserError, httptools.HttpParserUpgrade)


@dataclass(slots=True)
class Call:
    method: str
    path: str
    body: bytes = b""
    held: float = 0
    """The seconds for which the gateway was asked to hold its reply."""
    patience: float | None = None
    """In place of the client's time-out."""


def request_path(request_id: str) -> str:
    return f"/v1/requests/{quote(request_id, safe='')}"


class Gateway:
    """Where the gateway is, and who calls it."""

    def __init__(self, url: str | None, credential: str | None, tls: ssl.SSLContext | None, timeout: float) -> None:
        self.url = (url or os.environ.get("COUNTERSIGN_URL") or DEFAULT_URL).strip().rstrip("/")
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise ValueError("the gateway's URL must be such as https://gate.example.org:3100")
        if parts.scheme == "http" and not _is_loopback(parts.hostname):
            raise ValueError(f"{self.url} would send a credential over the network in the clear; use https")
        credential = (os.environ.get("COUNTERSIGN_CREDENTIAL", "") if credential is None else credential).strip()
        if not _VISIBLE.fullmatch(credential):
            raise ValueError("give a credential, or set COUNTERSIGN_CREDENTIAL; `countersign token issue` prints one")
        self.tls = (tls or ssl.create_default_context()) if parts.scheme == "https" else None
        self.host, self.port = parts.hostname, parts.port or (443 if self.tls else 80)
        self.timeout = timeout
        self._prefix = parts.path
        self._headers = f"Host: {parts.netloc}\r\nAuthorization: Bearer {credential}\r\nContent-Type: application/json"

    def frame(self, call: Call) -> bytes:
        if not (call.method.isalpha() and call.path.startswith("/") and _VISIBLE.fullmatch(call.path)):
            raise ValueError(f"{call.method!r} {call.path!r} is not a method and a percent-encoded path")
        start = f"{call.method} {self._prefix}{call.path} HTTP/1.1\r\n{self._headers}\r\n"
        return f"{start}{_trace_header()}Content-Length: {len(call.body)}\r\n\r\n".encode() + call.body

    def unreachable(self, error: Exception) -> Unreachable:
        return Unreachable(f"no answer from the gateway at {self.url}: {str(error) or 'timed out'}")


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _trace_header() -> str:
    """Only a program that has imported OpenTelemetry can be in a trace."""
    current_span = getattr(sys.modules.get("opentelemetry.trace"), "get_current_span", None)
    if not current_span or not (span := current_span().get_span_context()).is_valid:
        return ""
    return f"traceparent: 00-{span.trace_id:032x}-{span.span_id:016x}-{span.trace_flags:02x}\r\n"


class _Reply:
    """One response, as httptools reads it."""

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._chunks: list[bytes] = []
        self._is_json = False
        self.has_begun = self.is_whole = self.keeps_alive = False

    def feed(self, data: bytes) -> None:
        if not data:
            raise ConnectionResetError("the connection was closed")
        self.has_begun = True
        self._parser.feed_data(data)

    def on_header(self, name: bytes, value: bytes) -> None:
        if name.lower() == b"content-type":
            self._is_json = value.partition(b";")[0].endswith((b"/json", b"+json"))

    def on_body(self, chunk: bytes) -> None:
        self._chunks.append(chunk)

    def on_message_complete(self) -> None:
        self.is_whole, self.keeps_alive = True, self._parser.should_keep_alive()

    def take_events(self) -> list[Any]:
        """The whole events that have come, if this is a stream of them."""
        if self._parser.get_status_code() != 200:
            return []
        *events, rest = b"".join(self._chunks).split(b"\n\n")
        self._chunks = [rest]
        return [json.loads(event.removeprefix(b"data:")) for event in events if event.startswith(b"data:")]

    def value(self) -> Any:
        status, body = self._parser.get_status_code(), b"".join(self._chunks)
        try:
            value: Any = json.loads(body) if self._is_json else body.decode()
            if 200 <= status < 300:
                return value
            raise Problem(status, value["code"], value["detail"])
        except (ValueError, KeyError, TypeError):
            raise Unreachable(f"the answer, with status {status}, is not a gateway's") from None


Connection = TypeVar("Connection", socket.socket, "_Stream")


class _Pool(Generic[Connection]):
    """Idle connections. Each belongs to one process or event loop, and is of no use to another."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._idle: deque[tuple[Connection, object, float]] = deque()

    def _take(self, owner: object) -> Connection | None:
        while True:
            try:
                connection, its_owner, since = self._idle.pop()
            except IndexError:
                return None
            if its_owner == owner and time.monotonic() - since < IDLE_SECONDS:
                return connection
            connection.close()

    def _release(self, connection: Connection | None, owner: object, reply: _Reply) -> None:
        if connection and reply.keeps_alive:
            self._idle.append((connection, owner, time.monotonic()))
        elif connection:
            connection.close()

    def _fail_unless_stale(self, error: Exception, was_kept: bool, reply: _Reply) -> None:
        """A kept connection that the gateway has closed meanwhile is the one reason to send again."""
        if not was_kept or reply.has_begun or isinstance(error, TimeoutError):
            raise self._gateway.unreachable(error) from error

    def close(self) -> None:
        self._take(owner=None)


class Sockets(_Pool[socket.socket]):
    def send(self, call: Call) -> Any:
        request, owner = self._gateway.frame(call), os.getpid()
        while True:
            connection = kept = self._take(owner)
            reply = _Reply()
            try:
                connection = kept or self._connect()
                connection.settimeout((call.patience or self._gateway.timeout) + call.held)
                connection.sendall(request)
                while not reply.is_whole:
                    reply.feed(connection.recv(CHUNK_BYTES))
                return reply.value()
            except _FAULTS as error:
                self._fail_unless_stale(error, kept is not None, reply)
            finally:
                self._release(connection, owner, reply)

    def events(self, call: Call, silence: float) -> Iterator[Any]:
        """A stream's events. It ends only with an error, such as that nothing has come for `silence` seconds."""
        reply = _Reply()
        try:
            with self._connect() as connection:
                connection.sendall(self._gateway.frame(call))
                while not reply.is_whole:
                    reply.feed(connection.recv(CHUNK_BYTES))
                    connection.settimeout(silence)
                    yield from reply.take_events()
            reply.value()
            reply.feed(b"")
        except _FAULTS as error:
            raise self._gateway.unreachable(error) from error

    def _connect(self) -> socket.socket:
        gateway = self._gateway
        connection = socket.create_connection((gateway.host, gateway.port), gateway.timeout)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return gateway.tls.wrap_socket(connection, server_hostname=gateway.host) if gateway.tls else connection


class _Stream(asyncio.Protocol):
    """One connection on an event loop."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._reply = _Reply()
        self._done: asyncio.Future[None] | None = None

    async def exchange(self, request: bytes, reply: _Reply) -> None:
        if self._transport.is_closing():
            reply.feed(b"")
        self._reply, self._done = reply, self._loop.create_future()
        self._transport.write(request)
        await self._done

    def connection_made(self, transport: Any) -> None:
        self._transport = transport

    def data_received(self, data: bytes) -> None:
        if not self._done or self._done.done():
            return self._transport.abort()
        try:
            self._reply.feed(data)
        except _FAULTS as error:
            return self._done.set_exception(error)
        if self._reply.is_whole:
            self._done.set_result(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self.data_received(b"")

    def close(self) -> None:
        # Its loop may be another thread's. Once that has ended, the garbage collector closes the socket.
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._transport.abort)


class Streams(_Pool[_Stream]):
    async def send(self, call: Call) -> Any:
        gateway, loop = self._gateway, asyncio.get_running_loop()
        request = gateway.frame(call)
        while True:
            stream = kept = self._take(loop)
            reply = _Reply()
            try:
                async with asyncio.timeout((call.patience or gateway.timeout) + call.held):
                    if not stream:
                        _, stream = await loop.create_connection(_Stream, gateway.host, gateway.port, ssl=gateway.tls)
                    await stream.exchange(request, reply)
                return reply.value()
            except _FAULTS as error:
                self._fail_unless_stale(error, kept is not None, reply)
            finally:
                self._release(stream, loop, reply)
