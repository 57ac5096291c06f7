"""Agents that obey the gate by themselves: `agents KIND TOOL FOLDER`, with COUNTERSIGN_URL and COUNTERSIGN_CREDENTIAL.

Each says that it is ready, waits for a line, and runs one action until it is told to halt.
"""

import asyncio
import contextlib
import http.client
import json
import os
import queue
import sys
import threading
import time

from checks.harness import Client
from checks.lifecycle.marks import Marks

PHYSICAL_SILENCE, OTHER_SILENCE = 0.5, 3.0


def halts(url, credential, patience=60):
    """The frames of `GET /v1/halts`, until the stream ends."""
    with contextlib.closing(Client(url).connection) as connection:
        connection.timeout = patience
        connection.request("GET", "/v1/halts", headers={"Authorization": f"Bearer {credential}"})
        for line in connection.getresponse():
            if line.startswith(b"data:"):
                yield json.loads(line.removeprefix(b"data:"))


def await_cue():
    print("ready", flush=True)
    if not sys.stdin.readline():
        sys.exit()


def python_async(tool, marks):
    from countersign import AsyncClient, Halted

    async def run():
        async with AsyncClient() as gate:

            @gate.guard(tool)
            async def act():
                marks.add("started")
                try:
                    await asyncio.Event().wait()
                except asyncio.CancelledError:
                    await asyncio.to_thread(marks.halt)
                    raise

            try:
                await act()
            except Halted as halt:
                print(halt, file=sys.stderr)

    await_cue()
    asyncio.run(run())


def python_sync(tool, marks):
    import countersign

    await_cue()
    with contextlib.suppress(InterruptedError), countersign.Client() as gate, gate.permit(tool) as decision:
        marks.add("started")
        # Work that looks between its steps, and work that waits, take turns.
        while not (why := gate.halted(decision) or gate.halted(decision, 0.05)):
            time.sleep(0.01)
        print(why, file=sys.stderr)
        marks.halt()
        raise InterruptedError(why)


def bare_http(tool, marks):
    """All that the HTTP API asks of a client, with no library."""
    url, credential = os.environ["COUNTERSIGN_URL"], os.environ["COUNTERSIGN_CREDENTIAL"]
    await_cue()
    decision = Client(url, credential).ask(tool)
    if decision["decision"] != "ALLOW":
        sys.exit(f"it was not allowed: {decision['rationale']}")
    request, is_physical = decision["requestId"], decision.get("physical", False)
    # A reason to halt, or None for a sign of life.
    news = queue.SimpleQueue()

    def recheck():
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException, RuntimeError):
                if objection := Client(url, credential).post(f"/v1/requests/{request}/recheck", {})["objection"]:
                    news.put(objection)
                return
            time.sleep(0.05)

    def follow():
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException):
                for frame in halts(url, credential):
                    own = next(
                        (each["reason"] for each in frame.get("halted", []) if each["requestId"] == request), None
                    )
                    news.put(frame["stop"] or frame["ended"] or own or (frame.get("stalled") if is_physical else None))
                    if frame.get("missed"):
                        threading.Thread(target=recheck, daemon=True).start()
            if is_physical:
                news.put("the stream broke")
            time.sleep(0.05)

    threading.Thread(target=follow, daemon=True).start()
    marks.add("started")
    try:
        while not (why := news.get(timeout=PHYSICAL_SILENCE if is_physical else OTHER_SILENCE)):
            pass
    except queue.Empty:
        why = "the gateway fell silent"
    print(why, file=sys.stderr)
    marks.halt()
    with contextlib.suppress(OSError, http.client.HTTPException):
        Client(url, credential).call("POST", f"/v1/requests/{request}/outcome", {"status": "failed", "message": why})


if __name__ == "__main__":
    kind, tool, folder = sys.argv[1:]
    {agent.__name__: agent for agent in (python_async, python_sync, bare_http)}[kind](tool, Marks(folder))
