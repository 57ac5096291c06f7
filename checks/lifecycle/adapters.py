"""Every way to run an action under the gate. To hold another bridge or client to the scenarios, add it to ADAPTERS."""

import contextlib
import fcntl
import itertools
import json
import os
import socketserver
import subprocess
import sys
import threading
from urllib.parse import urlsplit

from checks.harness import ROOT
from checks.lifecycle.marks import Marks
from checks.lifecycle.rosbridge import Robot, WebSocket
from checks.mcp.peers import Http, Stdio, configured, wrapper_command


def python_command(module, *arguments):
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT / "python/src"), str(ROOT)]))
    return ["env", f"PYTHONPATH={path}", sys.executable, "-m", f"checks.lifecycle.{module}", *map(str, arguments)]


class Adapter:
    """Starts one long action, `move` or `think`, and marks what its far side is told."""

    # The gateway's own process runs the action.
    in_gateway = False
    # The far side says when it has halted.
    confirms = True

    def __init__(self, folder, action, stack):
        self.marks, self.action, self.stack = Marks(folder), action, stack

    def request(self):
        """The tool and the parameters by which the gate knows the action."""
        return f"far.{self.action}", {}

    def scope(self):
        return {"allowedTools": ["far.*"]}

    def config(self):
        """What the gateway's configuration needs."""
        return ""

    def connect(self, gateway, credential):
        """Does all that comes before asking."""
        raise NotImplementedError

    def begin(self):
        """Asks for the action, and does not wait."""
        raise NotImplementedError

    @contextlib.contextmanager
    def rehearsal(self, agent):
        """A short use of the same tool, which is asked for before the block and is over after it."""
        asked = agent.ask(*self.request())
        yield
        agent.post(f"/v1/requests/{asked['requestId']}/outcome", {"status": "completed"})

    def is_cut_off(self):
        """Whether the far side has ended without a word from the gate."""
        return False

    def spawn(self, command, **variables):
        pipe, environment = subprocess.PIPE, os.environ | variables
        process = self.stack.enter_context(
            subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, text=True)
        )
        self.stack.callback(process.kill)
        return process

    def serve(self, handler):
        """Runs a far side in this process, and gives its port."""
        server = self.stack.enter_context(socketserver.ThreadingTCPServer(("127.0.0.1", 0), handler))
        server.daemon_threads, server.marks, server.running = True, self.marks, {}
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        self.stack.callback(server.shutdown)
        return server.server_address[1]


class Mcp(Adapter):
    confirms = False

    def server(self):
        return python_command("mcp_server", self.marks.folder)

    def greet(self):
        self.peer.greet()
        assert self.action in self.peer.tools()

    def begin(self):
        self.peer.start("tools/call", {"name": self.action, "arguments": {}})

    @contextlib.contextmanager
    def rehearsal(self, agent):
        """A lease is for one definition of the tool, which only a call through the bridge names."""
        call = self.peer.start("tools/call", {"name": self.action, "arguments": {"briefly": True}})
        yield
        self.peer.reply(call)

    def is_cut_off(self):
        with open(self.marks.folder / "busy") as busy, contextlib.suppress(BlockingIOError):
            fcntl.flock(busy, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return True
        return False


class McpWrapper(Mcp):
    def connect(self, gateway, credential):
        command = wrapper_command(gateway.folder, self.server(), "--name", "far")
        self.peer = Stdio(command, env={"COUNTERSIGN_CREDENTIAL": credential})
        self.stack.enter_context(self.peer.process)
        self.stack.callback(self.peer.process.kill)
        self.greet()


class McpInGateway(Mcp):
    in_gateway = True

    def config(self):
        return configured("far", self.server())

    def connect(self, gateway, credential):
        self.peer = Http(f"{gateway.url}/mcp/far", credential)
        self.stack.callback(self.peer.close)
        self.greet()


class Rosbridge(Adapter):
    def request(self):
        return "ros2.send_goal", {"action": f"/{self.action}"}

    def scope(self):
        return {"allowedTools": ["ros2.*"], "allowedActions": ["*"]}

    def connect(self, gateway, credential):
        command = [gateway.binary, "--data-dir", gateway.folder, "--json", "ros2", "rosbridge"]
        command += ["--listen", "127.0.0.1:0", "--upstream", f"ws://127.0.0.1:{self.serve(Robot)}"]
        bridge = self.spawn(command, COUNTERSIGN_CREDENTIAL=credential)
        greeting = "".join(itertools.takewhile(lambda line: line.rstrip() != "}", bridge.stdout))
        assert greeting, f"the bridge exited with status {bridge.wait()}"
        self.client = WebSocket.connect(urlsplit(json.loads(greeting + "}")["address"]).port)
        self.stack.callback(self.client.close)

    def begin(self):
        goal = {"action": f"/{self.action}", "action_type": "far/action/Work", "args": {}}
        self.client.send(op="send_action_goal", id="goal", **goal)


class Responder(socketserver.BaseRequestHandler):
    """Never answers. It is told to halt by the end of its connection."""

    def handle(self):
        if self.request.recv(65536):
            self.server.marks.add("started")
            with contextlib.suppress(ConnectionError):
                while self.request.recv(65536):
                    pass
            self.server.marks.add("halted")


class Intent(Adapter):
    in_gateway = True
    confirms = False

    def connect(self, gateway, credential):
        rest = {"url": f"http://127.0.0.1:{self.serve(Responder)}/", "method": "POST", "timeout": "10m"}
        capability = {"capability_id": self.request()[0], "operation_class": "execute", "endpoints": {"rest": rest}}
        gateway.admin().post("/sip/capabilities", capability)
        self.agent = gateway.client(credential)
        self.stack.callback(self.agent.connection.close)

    def begin(self):
        envelope = {
            "actor": {"actor_id": "worker", "actor_type": "ai_agent", "name": "Worker"},
            "target": {"target_type": "capability"},
            "intent": {"intent_name": self.request()[0], "intent_domain": "checks", "operation_class": "execute"},
            "desired_outcome": {"summary": "Long work"},
        }
        headers = {"Authorization": f"Bearer {self.agent.credential}"}
        self.agent.connection.request("POST", "/sip/intents", json.dumps(envelope).encode(), headers)


class Agent(Adapter):
    """One of those in `agents`, in a process of its own."""

    kind = None

    def connect(self, gateway, credential):
        command = python_command("agents", self.kind, self.request()[0], self.marks.folder)
        self.process = self.spawn(command, COUNTERSIGN_URL=gateway.url, COUNTERSIGN_CREDENTIAL=credential)
        assert self.process.stdout.readline() == "ready\n"

    def begin(self):
        print(file=self.process.stdin, flush=True)


class PythonAsync(Agent):
    kind = "python_async"


class PythonSync(Agent):
    kind = "python_sync"


class BareHttp(Agent):
    kind = "bare_http"


ADAPTERS = [McpWrapper, McpInGateway, Rosbridge, Intent, PythonAsync, PythonSync, BareHttp]
