"""A robot whose goals run until they are cancelled, and as much of WebSocket as it and its client need."""

import base64
import contextlib
import hashlib
import itertools
import json
import os
import socket
import socketserver
import threading

TEXT, CLOSE, PING, PONG = 1, 8, 9, 10
CANCELED = 5


def masked(payload, mask):
    return bytes(byte ^ key for byte, key in zip(payload, itertools.cycle(mask), strict=False)) if mask else payload


class WebSocket:
    """Whole frames of under 64 KiB."""

    def __init__(self, connection, is_client):
        self.connection, self.is_client = connection, is_client
        self.reader, self.lock = connection.makefile("rb"), threading.Lock()
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    def connect(cls, port):
        self = cls(socket.create_connection(("127.0.0.1", port)), is_client=True)
        key = base64.b64encode(os.urandom(16)).decode()
        self.upgrade(
            f"GET / HTTP/1.1\r\nHost: 127.0.0.1:{port}\r\nSec-WebSocket-Version: 13\r\nSec-WebSocket-Key: {key}"
        )
        assert b"sec-websocket-accept" in self.head()
        return self

    @classmethod
    def accept(cls, connection):
        self = cls(connection, is_client=False)
        key = self.head().get(b"sec-websocket-key", b"")
        proof = base64.b64encode(hashlib.sha1(key + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()).decode()
        self.upgrade(f"HTTP/1.1 101 Switching Protocols\r\nSec-WebSocket-Accept: {proof}")
        return self

    def upgrade(self, head):
        self.connection.sendall(f"{head}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())

    def head(self):
        fields = (line.partition(b":") for line in itertools.takewhile(bytes.strip, self.reader))
        return {name.lower(): value.strip() for name, _, value in fields}

    def write(self, kind, payload):
        mask, flag = (os.urandom(4), 128) if self.is_client else (b"", 0)
        size = bytes([flag | len(payload)]) if len(payload) < 126 else bytes([flag | 126]) + len(payload).to_bytes(2)
        with self.lock, contextlib.suppress(OSError):
            self.connection.sendall(bytes([128 | kind]) + size + mask + masked(payload, mask))

    def send(self, **message):
        self.write(TEXT, json.dumps(message).encode())

    def __iter__(self):
        with contextlib.suppress(OSError):
            while len(head := self.reader.read(2)) == 2 and (kind := head[0] & 15) != CLOSE:
                size = int.from_bytes(self.reader.read(2)) if head[1] & 127 == 126 else head[1] & 127
                mask = self.reader.read(4 if head[1] & 128 else 0)
                payload = masked(self.reader.read(size), mask)
                if kind == PING:
                    self.write(PONG, payload)
                elif kind == TEXT:
                    yield json.loads(payload)

    def close(self):
        self.reader.close()
        self.connection.close()


class Robot(socketserver.BaseRequestHandler):
    """A goal can be cancelled from any connection, and goes on when its own is closed."""

    def handle(self):
        line, goals = WebSocket.accept(self.request), self.server.running
        for frame in line:
            about = {name: frame[name] for name in ("id", "service", "action") if name in frame}
            if frame["op"] == "send_action_goal":
                goals[frame["id"]] = line
                line.send(op="action_feedback", values={}, **about)
                self.server.marks.add("started")
            elif frame["op"] == "cancel_action_goal" and (sender := goals.pop(frame["id"], None)):
                threading.Thread(target=self.cancel, args=(sender, about), daemon=True).start()
            elif frame["op"] == "call_service":
                line.send(op="service_response", result=True, values={}, **about)

    def cancel(self, sender, about):
        self.server.marks.halt()
        sender.send(op="action_result", result=True, status=CANCELED, values={}, **about)
