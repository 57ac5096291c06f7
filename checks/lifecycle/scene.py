"""A gateway with one agent, one adapter and one action, and what can befall them."""

import contextlib
import itertools
import json
import os
import signal
import subprocess

from checks import harness
from checks.lifecycle.agents import halts

# Only keeps a broken check from hanging. It is far below an action's budget, which would halt it too.
PATIENCE = float(os.environ.get("LIFECYCLE_PATIENCE", 30))

WORKER = "did:sint:agent:worker"
LIMITS = {"eStopBinding": "service", "proximityGuard_m": 1}
CONFIG = """
[gate]
novel_tool_tier = 0

[mcp]
notify = false

[[tool]]
match = "{tool}"
tier = {tier}
physical = {physical}
"""


class Overtaken(AssertionError):
    """A deadline of the product's came before the scenario's next step, or the product is wrong. Retries tell which."""


def eventually(what, look):
    try:
        return harness.eventually(look, PATIENCE)
    except TimeoutError:
        raise AssertionError(f"it never happened that {what}") from None


class Scene:
    def __init__(self, folder, stack, shim, adapter, *, physical, leased=False):
        self.stack = stack
        self.adapter = adapter(folder, "move" if physical else "think", stack)
        self.marks = self.adapter.marks
        config = CONFIG.format(tool=self.adapter.request()[0], tier=2 if leased else 1, physical=json.dumps(physical))
        prefix = ["env", f"LD_PRELOAD={shim}", f"STALL_FLAG={folder}/stall", f"STALL_MARK={folder}/stalled"]
        self.gateway = harness.Gateway(
            folder / "data", config + self.adapter.config(), prefix=prefix, log=folder / "log"
        )
        stack.callback(self.gateway.stop, signal.SIGKILL)
        stack.callback(self.marks.remove, "hold")

        issued = self.gateway.issue("worker", scope=self.adapter.scope(), physicalConstraints=LIMITS)
        self.token, self.credential = issued["token"]["tokenId"], issued["credential"]
        self.other = self.gateway.issue("other")["credential"]
        self.sensor = self.admin.post("/v1/operators", {"name": "eyes", "roles": ["sensor"]})["credential"]
        if physical:
            self.sense()
        self.adapter.connect(self.gateway, self.credential)

    def client(self, credential):
        """A new connection each time, since the gateway may have been restarted."""
        client = self.gateway.client(credential)
        client.connection.timeout = PATIENCE
        self.stack.callback(client.connection.close)
        return client

    @property
    def admin(self):
        return self.client((self.gateway.folder / "admin.key").read_text().strip())

    def begin(self):
        """Returns once the action has run for some beats, so that what comes next meets it under way."""
        self.adapter.begin()
        eventually("the action started", lambda: self.marks.count("started") or self.events("POLICY_ESCALATE")[1:])
        if not self.marks.count("started"):
            raise Overtaken("the lease did not cover the action")
        self.request = self.events("POLICY_ALLOW")[-1]["detail"]["requestId"]
        self.goes_on(beats=2)
        return self

    def beats(self, count):
        """Lets this many of the gateway's frames pass. They come ten times a second, unless it is held up too."""
        with contextlib.closing(halts(self.gateway.url, self.other, PATIENCE)) as frames:
            assert len(list(itertools.islice(frames, count + 1))) > count, "the stream of halts ended"

    def goes_on(self, beats):
        self.beats(beats)
        if self.marks.count("halted") or self.adapter.is_cut_off():
            raise Overtaken("the action was halted without cause")

    def halts(self):
        eventually("the far side was told to halt", lambda: self.marks.count("halted"))
        assert self.marks.count("started") == 1

    def ends(self):
        """As `halts`, where the far side may instead go down with the gateway."""
        if self.adapter.in_gateway:
            eventually("the far side ended", lambda: self.marks.count("halted") or self.adapter.is_cut_off())
        else:
            self.halts()

    def events(self, kind):
        with contextlib.closing((admin := self.admin).connection):
            return admin.get(f"/v1/ledger?eventType={kind}&agentDID={WORKER}")["events"]

    def reads(self, state):
        agent = self.client(self.credential)
        eventually(f"the request read {state}", lambda: agent.get(f"/v1/requests/{self.request}")["state"] == state)

    def unconfirmed(self):
        with contextlib.closing((admin := self.admin).connection):
            return admin.get("/v1/estop")["unconfirmed"]

    def stop(self, **members):
        self.admin.post("/v1/estop", {"reason": "a check", **members})

    def sense(self, nearest_m=10, valid_for_ms=3_600_000):
        context = {"environmentClass": "indoor_structured", "sensorHealth": "nominal", "nearestHuman_m": nearest_m}
        report = {"agentDID": WORKER, "contextSnapshot": context, "validFor_ms": valid_for_ms}
        self.client(self.sensor).post("/v1/context", report)

    def lease(self, seconds):
        """Has a person allow the action's tool for a while, in answer to an earlier request. Gives the lease's path."""
        admin = self.admin
        with self.adapter.rehearsal(self.client(self.credential)):
            [waiting] = eventually("a request waited", lambda: admin.get("/v1/approvals/pending")["approvals"])
            admin.post(f"/v1/approvals/{waiting['approvalId']}/resolve", {"decision": "approved", "lease_s": seconds})
        return f"/v1/grants/{waiting['approvalId']}"

    @contextlib.contextmanager
    def stalled_disk(self):
        """Another agent's decision is stuck in its sync, and so is every later sync, until the block ends."""
        self.marks.add("stall")
        try:
            body = json.dumps({"requestedAction": {"toolName": "note"}}).encode()
            headers = {"Authorization": f"Bearer {self.other}"}
            self.client(self.other).connection.request("POST", "/v1/intercept", body, headers)
            eventually("a sync stalled", (self.marks.folder / "stalled").exists)
            yield
        finally:
            self.marks.remove("stall")

    @contextlib.contextmanager
    def frozen_gateway(self):
        os.kill(self.gateway.pid, signal.SIGSTOP)
        try:
            os.waitid(os.P_PID, self.gateway.pid, os.WSTOPPED)
            yield
        finally:
            os.kill(self.gateway.pid, signal.SIGCONT)

    def restart(self, how):
        self.gateway.stop(how)
        self.gateway.start(self.gateway.url.removeprefix("http://"))

    def run(self, *arguments):
        command = [self.gateway.binary, "--data-dir", self.gateway.folder, *arguments]
        return subprocess.run(command, stdin=subprocess.DEVNULL, timeout=PATIENCE, check=False).returncode
