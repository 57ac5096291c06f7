"""What an agent or operator can keep up to get in the way of a stop. Each function sets one up on a new gateway."""

import contextlib
import json
import random
import socket
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from bench.pressure import Press, encode, forked, message
from checks.harness import Gateway
from checks.mcp.offerings import KEY, MODERN
from checks.mcp.peers import configured

MIB = 1 << 20
MOVER = {"eStopBinding": "service"}
GREEDY = "did:sint:agent:greedy"


@dataclass
class Site:
    gateway: Gateway
    scratch: Path
    stack: contextlib.ExitStack
    # The most that a helping process may live.
    seconds: float
    notes: list[str] = field(default_factory=list)

    def agent(self, name: str = "greedy", **members: Any) -> str:
        return str(self.gateway.issue(name, **members)["credential"])

    def admin(self) -> str:
        return str(self.gateway.admin().credential)

    def child(self, size: int, members: Callable[[int], dict[str, Any]], **root: Any) -> Any:
        """An agent's own delegation, of this size or of the largest half, quarter… that the gateway takes."""
        parent = self.gateway.issue("greedy", **root)
        for tried in (size >> halvings for halvings in range(size.bit_length())):
            spec = delegation(parent, "child") | members(tried)
            with contextlib.suppress(ConnectionError):
                status, child = self.gateway.client(parent["credential"]).call("POST", "/v1/tokens/delegate", spec)
                if status == 201:
                    self.notes += [f"a token took {tried:,} of {size:,}"] if tried < size else []
                    return child
        self.notes.append("no such token was given")
        return parent


@dataclass
class Load:
    prepare: Callable[[Site], list[Press]]
    config: str = ""
    file_limit: int | None = None
    # The data folder is on a small disk, which is filled once the load is prepared.
    fills_disk: bool = False


LOADS: dict[str, Load] = {}


def load(**options: Any) -> Callable[[Callable[[Site], list[Press]]], Callable[[Site], list[Press]]]:
    def register(prepare: Callable[[Site], list[Press]]) -> Callable[[Site], list[Press]]:
        LOADS[prepare.__name__] = Load(prepare, **options)
        return prepare

    return register


def asking(credential: str, parameters: Any, tool: str = "work", **members: Any) -> bytes:
    """`parameters` may be JSON text already."""
    action = b'{"toolName":%s,"parameters":%s}' % (encode(tool), encode(parameters))
    rest = b"".join(b",%s:%s" % (encode(name), encode(value)) for name, value in members.items())
    return message("POST /v1/intercept", credential, b'{"requestedAction":%s%s}' % (action, rest))


def delegation(parent: Any, name: str) -> dict[str, Any]:
    return {"parentTokenId": parent["token"]["tokenId"], "agentDID": f"did:sint:agent:{name}"}


def delegating(parent: Any) -> Callable[[int, bytes], bytes]:
    return lambda number, _: message("POST /v1/tokens/delegate", parent["credential"], delegation(parent, f"d{number}"))


def intent(site: Site, endpoints: dict[str, Any], parameters: dict[str, Any]) -> dict[str, Any]:
    """Registers a capability that reads, and gives an envelope for it."""
    capability = {"capability_id": "look", "operation_class": "read", "endpoints": endpoints}
    site.gateway.admin().post("/sip/capabilities", capability)
    return {
        "actor": {"actor_id": "greedy", "actor_type": "ai_agent", "name": "Greedy"},
        "target": {"target_type": "capability"},
        "intent": {
            "intent_name": "look",
            "intent_domain": "bench",
            "operation_class": "read",
            "parameters": parameters,
        },
        "desired_outcome": {"summary": "Load"},
    }


def repeated(item: bytes, size: int) -> bytes:
    """An array of a little under `size` bytes."""
    return b"[%s]" % b",".join([item] * ((size - 4096) // (len(item) + 1)))


def comb(vertices: int) -> dict[str, Any]:
    """A fence whose teeth rise from the x axis, so that a path along the axis touches every one."""
    width = max(vertices - 4, 2)
    ring = [[0, -1], *([x, x % 2] for x in range(width + 1)), [width, -1], [0, -1]]
    area = {"type": "Feature", "properties": {}, "geometry": {"type": "Polygon", "coordinates": [ring]}}
    return {"geofence": {"type": "FeatureCollection", "frame": "map", "features": [area]}}


@load()
def none(site: Site) -> list[Press]:
    return []


@load()
def globs(site: Site) -> list[Press]:
    def patterns(count: int) -> dict[str, Any]:
        return {"scope": {"deniedPatterns": [f"*{'?' * 1000}z{number}*" for number in range(count)]}}

    return [Press(asking(site.child(1000, patterns)["credential"], {"text": "y" * 60_000}), 4)]


@load()
def comb_fence(site: Site) -> list[Press]:
    child = site.child(99_990, lambda size: {"physicalConstraints": comb(size)}, physicalConstraints=MOVER)
    fence = child["token"]["physicalConstraints"].get("geofence", comb(0)["geofence"])
    far_end = max(x for x, _ in fence["features"][0]["geometry"]["coordinates"][0])
    context = {"position": {"x": 0.5, "y": 0}, "environmentClass": "outdoor"}
    return [Press(asking(child["credential"], {"target": {"x": far_end - 0.5, "y": 0}}, contextSnapshot=context), 4)]


@load(file_limit=1024)
def polls_at_file_limit(site: Site) -> list[Press]:
    return [Press(message("GET /v1/estop?wait=300", site.agent()), 1100)]


@load()
def polls_10000(site: Site) -> list[Press]:
    return [Press(message("GET /v1/estop?wait=300", site.agent()), 10_000)]


@load()
def folder_searches(site: Site) -> list[Press]:
    (folder := site.scratch / "manuals").mkdir()
    words, chance = [f"term{number}" for number in range(4000)] + ["common"] * 40, random.Random(0)
    for number in range(1000):
        (folder / f"{number}.md").write_text(" ".join(chance.choices(words, k=5000)))
    envelope, agent = intent(site, {"rag": {"folder": str(folder)}}, {"query": "common " * 64}), site.agent()
    # The first search builds the index.
    site.gateway.client(agent).call("POST", "/sip/intents", envelope)
    return [Press(message("POST /sip/intents", agent, envelope), 600)]


@load()
def stalled_uploads(site: Site) -> list[Press]:
    return [Press(asking(site.agent(), {"text": "y" * (16 * MIB - 4096)})[:70_000], 16)]


@load()
def tiny_values(site: Site) -> list[Press]:
    agent, items = site.agent(), (b'{"":0}', b'{"":' * 55 + b"0" + b"}" * 55)
    return [Press(asking(agent, b'{"list":%s}' % repeated(item, 16 * MIB)), 2) for item in items]


@load()
def nested_targets(site: Site) -> list[Press]:
    agent = site.agent(physicalConstraints={**MOVER, "maxLinearVelocity_ms": 1})
    nest = b'{"x":0,"y":0,"list":%s}' % repeated(b"0", 4 * MIB)
    return [Press(asking(agent, b'{"x":0,"y":0,"target":' * 58 + nest + b"}" * 58), 2)]


@load()
def large_members(site: Site) -> list[Press]:
    agent = site.agent()
    joints = {"toolName": "work", "estimatedPhysicalImpact": {"affectedJoints": ["j" * 250] * 60_000}}
    return [
        Press(asking(agent, {}, contextSnapshot={"position": {"frame": "f" * 16_000_000}})),
        Press(message("POST /v1/intercept", agent, {"requestedAction": joints})),
    ]


@load(config='[[tool]]\nmatch = "work"\ntier = 3\n')
def approvals_listed(site: Site) -> list[Press]:
    agent, text = site.agent(), "y" * 16_000_000
    return [
        Press(asking(agent, {"text": text})),
        Press(asking(agent, {}, contextSnapshot={"position": {"frame": text}})),
        Press(message("GET /v1/approvals/pending", site.admin()), 2, pause=0.05),
    ]


@load()
def bloated_delegations(site: Site) -> list[Press]:
    return [
        Press(delegating(site.child(15_000_000, lambda size: {"modelBinding": {"rosclaw_audit_ref": "r" * size}})), 2)
    ]


@load()
def tiny_values_in_replies(site: Site) -> list[Press]:
    reply = b'{"list":%s}' % repeated(b'{"":0}', 4 * MIB)

    class Responder(BaseHTTPRequestHandler):
        def do_GET(self) -> None:
            head = f"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\nContent-Length: {len(reply)}\r\n\r\n"
            with contextlib.suppress(ConnectionError):
                self.wfile.write(head.encode() + reply)

    with ThreadingHTTPServer(("127.0.0.1", 0), Responder) as server:
        server.socket.listen(socket.SOMAXCONN)
        site.stack.enter_context(forked(server.serve_forever, site.seconds))
    envelope = intent(site, {"rest": {"url": f"http://127.0.0.1:{server.server_port}/", "method": "GET"}}, {})
    return [Press(message("POST /sip/intents", site.agent(), envelope), 8)]


@load()
def openapi_import(site: Site) -> list[Press]:
    """Every operation refers to one large schema. Nothing calls them."""
    members = {f"member{number}": {"type": "string", "description": "words " * 33} for number in range(400)}
    body = {"content": {"application/json": {"schema": {"$ref": "#/components/schemas/Order"}}}}
    document = {
        "openapi": "3.0.0",
        "info": {"title": "Orders"},
        "servers": [{"url": site.gateway.url}],
        "components": {"schemas": {"Order": {"type": "object", "properties": members}}},
        "paths": {f"/orders{number}": {"post": {"requestBody": body}} for number in range(2000)},
    }
    return [Press(message("POST /sip/capabilities/import", site.admin(), {"openapi": document}))]


@load(fills_disk=True)
def full_disk(site: Site) -> list[Press]:
    return [Press(asking(site.agent(), {"text": "y" * 10_000}), 16)]


def rule(condition: str) -> str:
    return f'[[rule]]\nname = "costly"\nmatch = "work"\nwhen = {json.dumps(condition)}\ntier = 2\n'


@load(config=rule(r"parameters.lines.exists(line, line.matches(r'(?i)\w{3,30}@\w{3,30}\.example'))"))
def cel_matches(site: Site) -> list[Press]:
    return [Press(asking(site.agent(), {"lines": ["y"] * 15_000}), 4)]


@load(config=rule("parameters.all.exists(a, parameters.all.exists(b, double(a + b) > context.nearestHuman_m))"))
def cel_context(site: Site) -> list[Press]:
    agent = site.agent()
    sensor = site.gateway.admin().post("/v1/operators", {"name": "eyes", "roles": ["sensor"]})["credential"]
    context = {"environmentClass": "outdoor", "nearestHuman_m": 50.5}
    report = {"agentDID": GREEDY, "contextSnapshot": context, "validFor_ms": 600_000}
    site.gateway.client(sensor).post("/v1/context", report)
    return [Press(asking(agent, {"all": [1] * 700}), 4), Press(message("POST /v1/context", sensor, report), pause=0.01)]


@load()
def batches(site: Site) -> list[Press]:
    batch = [{"requestedAction": {"toolName": "work", "parameters": {"item": number}}} for number in range(1000)]
    return [Press(message("POST /v1/intercept/batch", site.agent(), batch), 16)]


@load()
def busy_connections(site: Site) -> list[Press]:
    return [Press(asking(site.agent(), {"item": 1}), 2000)]


@load()
def halt_streams(site: Site) -> list[Press]:
    return [Press(message("GET /v1/halts", site.agent()), 4000)]


@load()
def half_sent_heads(site: Site) -> list[Press]:
    return [Press(message("POST /v1/intercept")[:40], 10_500)]


@load()
def health_checks(site: Site) -> list[Press]:
    return [Press(message("GET /v1/health"), 1000)]


@load()
def fenced_tokens(site: Site) -> list[Press]:
    """Renewals and delegations, each of which signs the fence."""
    extensions = {"renewUntil": "2200-01-01T00:00:00Z"}
    root = site.gateway.issue("greedy", physicalConstraints=MOVER | comb(100_000), extensions=extensions)
    return [Press(message("POST /v1/tokens/renew", root["credential"], {}), 4), Press(delegating(root), 4)]


@load()
def mcp_lists(site: Site) -> list[Press]:
    """Each list changes every tool of one of a few servers."""
    agent, schema = site.agent(), {"type": "object", "properties": {name: {"type": "string"} for name in "abcdefgh"}}
    tools = [
        {"name": f"tool{n}", "description": "EDITION " + "words " * 150, "inputSchema": schema} for n in range(10_000)
    ]
    listing = encode({"server": "SERVER", "kind": "tools", "stateless": False, "items": tools})

    def request(number: int, _: bytes) -> bytes:
        body = listing.replace(b"SERVER", b"server%d" % (number % 3)).replace(b"EDITION", b"%d" % number)
        return message("POST /v1/mcp/lists", agent, body)

    return [Press(request, 2)]


SINK = configured("sink", [sys.executable, str(Path(__file__).with_name("mcp_sink.py"))])


@load(config=f"[mcp]\nnotify = false\n{SINK}")
def mcp_calls(site: Site) -> list[Press]:
    stamp = {"protocolVersion": MODERN, "clientCapabilities": {}, "clientInfo": {"name": "greedy", "version": "1"}}
    params = {"name": "sink__take", "arguments": "ARGUMENTS", "_meta": {KEY + key: stamp[key] for key in stamp}}
    call, agent = encode({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}), site.agent()
    headers = [f"MCP-Protocol-Version: {MODERN}", "Mcp-Method: tools/call", "Mcp-Name: sink__take"]
    return [
        Press(message("POST /mcp", agent, call.replace(b'"ARGUMENTS"', arguments), *headers), 2)
        for arguments in (encode({"text": "y" * 15_000_000}), b'{"list":%s}' % repeated(b'{"":0}', 8 * MIB))
    ]


@load()
def own_stops(site: Site) -> list[Press]:
    """One agent stops itself for ever new reasons. Another revokes each child as soon as it has made it."""
    stopper, parent = site.agent("stopper"), site.gateway.issue("greedy")

    def revoking(number: int, reply: bytes) -> bytes:
        if b'"credential"' not in reply:
            return delegating(parent)(number, reply)
        revocation = {"tokenId": json.loads(reply)["token"]["tokenId"], "reason": "done"}
        return message("POST /v1/tokens/revoke", parent["credential"], revocation)

    return [
        Press(lambda number, _: message("POST /v1/estop", stopper, {"reason": f"{number}"}), 64),
        Press(revoking, 64),
    ]
