"""An MCP server on stdio for which a call without arguments never returns: `mcp_server FOLDER`.

From such a call until it exits, it holds a lock on the file `busy`.
"""

import fcntl
import json
import sys

from checks.lifecycle.marks import Marks

RESULTS = {
    "initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "far", "version": "1"},
    },
    "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("move", "think")]},
    "tools/call": {"content": []},
    "ping": {},
}


def main():
    marks, calls = Marks(sys.argv[1]), set()
    with open(marks.folder / "busy", "a") as busy:
        for message in map(json.loads, sys.stdin):
            method = message.get("method")
            if method == "tools/call" and not message["params"].get("arguments"):
                fcntl.flock(busy, fcntl.LOCK_SH)
                calls.add(message["id"])
                marks.add("started")
            elif method == "notifications/cancelled" and message["params"]["requestId"] in calls:
                marks.add("halted")
            elif method and "id" in message:
                unknown = {"error": {"code": -32601, "message": f"there is no {method}"}}
                answer = {"result": RESULTS[method]} if method in RESULTS else unknown
                print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **answer}), flush=True)


if __name__ == "__main__":
    main()
