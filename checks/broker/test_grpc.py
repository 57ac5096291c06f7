"""The grpc binding against grpcio."""

import importlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import grpc
import pytest
from grpc_reflection.v1alpha import reflection

from checks.broker.support import content

COUNT = "depot.v1.Stock/Count"


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    out = tmp_path_factory.mktemp("generated")
    outputs = [f"--python_out={out}", f"--grpc_python_out={out}", f"--descriptor_set_out={out}/stock.pb"]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports", *outputs, "stock.proto"]
    subprocess.run(command, cwd=Path(__file__).parent, check=True)
    sys.path.insert(0, str(out))
    return out


@contextmanager
def depot(reflects):
    messages, stubs = importlib.import_module("stock_pb2"), importlib.import_module("stock_pb2_grpc")

    class Stock(stubs.StockServicer):
        def __init__(self):
            self.calls, self.ended = [], threading.Event()

        def Count(self, request, context):
            self.calls.append((dict(context.invocation_metadata()), context.time_remaining()))
            if request.item_name == "ghost":
                context.abort(grpc.StatusCode.NOT_FOUND, "no such item: “ghost”")
            if request.item_name == "slow":
                context.add_callback(self.ended.set)
                self.ended.wait(30)
            return messages.CountReply(as_of=request.as_of, note="x" * 5000 if request.item_name == "wordy" else "")

    server, stock = grpc.server(ThreadPoolExecutor(4)), Stock()
    stubs.add_StockServicer_to_server(stock, server)
    if reflects:
        reflection.enable_server_reflection(["depot.v1.Stock"], server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"http://127.0.0.1:{port}", stock
    finally:
        server.stop(0)


def test_a_unary_call_by_reflection(desk, generated):
    with depot(reflects=True) as (url, stock):
        endpoint = {"url": url, "method": COUNT, "headers": {"Authorization": "Bearer sesame"}, "max_reply_bytes": 1000}
        desk.register("count", "read", grpc=endpoint)
        reply = desk.send("count", {"item_name": "tea", "asOf": "2027-01-02T03:04:05Z"}, trace_id="t-1")
        assert content(reply) == {"on_hand": 0, "as_of": "2027-01-02T03:04:05Z", "note": ""}
        [(metadata, time_left)] = stock.calls
        assert (metadata["authorization"], metadata["x-sip-trace-id"]) == ("Bearer sesame", "t-1") and time_left < 31

        def error(item, **members):
            return desk.send("count", {"item_name": item}, **members)["error"]

        assert "NOT_FOUND; it said: no such item: “ghost”" in error("ghost")["message"]
        assert "over the limit of 1000 bytes" in error("wordy")["message"]
        assert error(5)["code"] == desk.send("count", {"item": "tea"})["error"]["code"] == "bad_parameters"
        assert error("slow", constraints={"time_budget_ms": 1000})["code"] == "timed_out" and stock.ended.wait(30)
        desk.register("watch", "read", grpc={"url": url, "method": "depot.v1.Stock/Watch"})
        assert "only unary" in desk.send("watch")["error"]["message"]
        assert len(stock.calls) == 4


def test_a_server_without_reflection_takes_a_descriptor_set(desk, generated):
    with depot(reflects=False) as (url, _):
        add = ["capability", "add", "count", "--class", "read", "--grpc", url, "--method"]
        assert desk.gateway.run(*add, COUNT).returncode == 0
        assert "descriptor_set" in desk.send("count")["error"]["message"]
        assert "no method" in desk.gateway.run(*add, f"{COUNT}s", "--descriptor-set", generated / "stock.pb").stderr
        assert desk.gateway.run(*add, COUNT, "--descriptor-set", generated / "stock.pb").returncode == 0
        assert content(desk.send("count", {"item_name": "tea"}))["on_hand"] == 0


def test_protobuf_editions_are_refused_by_name(desk, tmp_path):
    proto = 'edition = "2023"; package new; message Empty {} service Stock { rpc Count(Empty) returns (Empty); }'
    (tmp_path / "new.proto").write_text(proto)
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--descriptor_set_out=new.pb", "new.proto"]
    subprocess.run(command, cwd=tmp_path, check=True)
    add = ["capability", "add", "count", "--class", "read", "--grpc", "http://127.0.0.1:9", "--method"]
    assert "Editions" in desk.gateway.run(*add, "new.Stock/Count", "--descriptor-set", tmp_path / "new.pb").stderr
    assert desk.gateway.run("capability", "list").returncode == 0
