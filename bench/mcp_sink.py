"""An MCP server on stdio with one tool, which does nothing. It parses no large call, so that the load is the gate's."""

import json
import re
import sys

RESULTS = {
    b"initialize": {
        "protocolVersion": "2025-11-25",
        "capabilities": {"tools": {}},
        "serverInfo": {"name": "sink", "version": "1"},
    },
    b"tools/list": {
        "tools": [{"name": "take", "inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}]
    },
    b"tools/call": {"content": []},
}


def main() -> None:
    for line in sys.stdin.buffer:
        ends = line[:1000] + line[-1000:]
        method, number = re.search(rb'"method":"([^"]+)"', ends), re.search(rb'"id":(\d+|"[^"]*")', ends)
        if method and number:
            unknown = {"error": {"code": -32601, "message": "there is no such method"}}
            answer = {"result": RESULTS[method[1]]} if method[1] in RESULTS else unknown
            print(json.dumps({"jsonrpc": "2.0", "id": json.loads(number[1]), **answer}), flush=True)


if __name__ == "__main__":
    main()
