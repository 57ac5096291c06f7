"""What the ROS 2 bridges add to a velocity stream, and how soon a stop is on the wire.

Run it as `bench/run ros2`.
"""

import argparse
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

from bench.gate import Subject
from checks.harness import ROOT, Gateway, eventually
from checks.ros2 import idl
from checks.ros2.rig import bridge, fence, require_only_loopback, square
from checks.ros2.rover import Rover

ROVER = {"agentDID": "did:sint:agent:rover", "reason": "benchmark"}
HOLD = ["--hold", "/cmd_vel=5s"]


@dataclass
class Wire:
    """A way to send a forward speed, and each command that has arrived with its time."""

    send: Callable[[float], object]
    arrived: list[tuple[float, float, float, float]]

    def drive(self, speed: float) -> None:
        def has_arrived() -> bool:
            self.send(speed)
            time.sleep(0.01)
            return bool(self.arrived) and self.arrived[-1][1] == speed

        eventually(has_arrived)


@contextmanager
def websocket(url: str, rover: Rover) -> Iterator[Wire]:
    with connect(url, compression=None) as socket:

        def send(speed: float) -> None:
            twist = {"linear": {"x": speed, "y": 0, "z": 0}, "angular": {"x": 0, "y": 0, "z": 0}}
            socket.send(json.dumps({"op": "publish", "topic": "/cmd_vel", "msg": twist}))

        def drain() -> None:
            with suppress(ConnectionClosed):
                for _ in socket:
                    pass

        threading.Thread(target=drain, daemon=True).start()
        socket.send(json.dumps({"op": "advertise", "topic": "/cmd_vel", "type": "geometry_msgs/msg/Twist"}))
        yield Wire(send, rover.commands)


def dds(agent_domain: int, robot_domain: int) -> Wire:
    writer, robot = idl.Node(agent_domain).writer("rt/cmd_vel", idl.Twist), idl.Node(robot_domain)
    inbox = robot.inbox("rt/cmd_vel", idl.Twist)
    wire = Wire(lambda speed: writer.write(idl.twist(speed)), [])

    def listen() -> None:
        # Without a subscriber to the e-stop, motion is deferred.
        _estop = robot.inbox("rt/estop", idl.Bool)
        for sample in inbox.reader.take_iter():
            if isinstance(sample, idl.Twist):
                wire.arrived.append((time.perf_counter(), sample.linear.x, 0, 0))

    threading.Thread(target=listen, daemon=True).start()
    return wire


def percentiles(seconds: list[float]) -> tuple[float, float]:
    cuts = statistics.quantiles(seconds, n=100)
    return cuts[49] * 1000, cuts[98] * 1000


def stream(wire: Wire, rate: int, seconds: int) -> tuple[float, float, float]:
    """The latency's p50 and p99, and the share that arrived. Each command has a speed of its own to be known by."""
    wire.drive(0.001)
    wire.arrived.clear()
    sent, started = {}, time.perf_counter()
    for number in range(rate * seconds):
        time.sleep(max(0, started + number / rate - time.perf_counter()))
        speed = 0.01 + number / 1e7
        sent[speed] = time.perf_counter()
        wire.send(speed)
    time.sleep(0.3)
    latencies = [came - sent[speed] for came, speed, *_ in wire.arrived if speed in sent]
    return *percentiles(latencies), len(latencies) / len(sent)


def stops(gateway: Gateway, wire: Wire, count: int) -> tuple[float, float]:
    admin, times = gateway.admin(), []
    for _ in range(count):
        wire.drive(0.01)
        wire.arrived.clear()
        asked = time.perf_counter()
        admin.post("/v1/estop", ROVER)
        times.append(eventually(lambda: [came for came, speed, *_ in wire.arrived if not speed])[0] - asked)
        admin.post("/v1/estop/clear", ROVER)
    return percentiles(times)


def measure(name: str, subject: Subject, direct: Wire, guarded: Wire, seconds: int, count: int) -> None:
    for rate in (100, 1000):
        (base_p50, base_p99, _), (p50, p99, share) = stream(direct, rate, seconds), stream(guarded, rate, seconds)
        added = f"adds p50 {p50 - base_p50:.2f} ms, p99 {p99 - base_p99:.2f} ms"
        print(f"{name}, {rate} Hz: {added} to {base_p50:.2f} and {base_p99:.2f} ms; {share:.1%} arrived")
    print("{}, e-stop to zero: p50 {:.2f} ms, p99 {:.2f} ms".format(name, *stops(subject.gateway, guarded, count)))
    with subject.flood():
        print(
            "{}, the same under full load: p50 {:.2f} ms, p99 {:.2f} ms".format(
                name, *stops(subject.gateway, guarded, count)
            )
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=8, help="the length of each stream")
    parser.add_argument("--stops", type=int, default=200)
    options = parser.parse_args()
    require_only_loopback()
    with tempfile.TemporaryDirectory(dir=ROOT / "target") as scratch:
        subject, rover = Subject(Path(scratch) / "data"), Rover()
        with subject.gateway as gateway:
            arguments = ["rosbridge", "--listen", "127.0.0.1:0", "--upstream", rover.url, "--odometry", "/odom", *HOLD]
            with (
                bridge(gateway, arguments, geofence=fence(square(-50, 50))) as address,
                websocket(rover.url, rover) as direct,
                websocket(address, rover) as guarded,
            ):
                measure("rosbridge", subject, direct, guarded, options.seconds, options.stops)
            gateway.admin().post("/v1/context/release", {"agentDID": ROVER["agentDID"]})
            with bridge(gateway, ["dds", "--agent-domain", "1", "--robot-domain", "2", *HOLD]):
                measure("DDS", subject, dds(3, 3), dds(1, 2), options.seconds, options.stops)


if __name__ == "__main__":
    main()
