"""A real MCP server. With a port it speaks HTTP, and else stdio."""

import asyncio
import os
import sys
import time

from mcp.server import MCPServer

app = MCPServer("warehouse", log_level="CRITICAL")
notes = {}


@app.tool()
def count(item: str) -> int:
    """Units of an item in stock."""
    return {"bolts": 12, "nuts": 7}[item]


@app.tool()
def note(key: str, text: str = "") -> str:
    """Keep a note, and give the earlier one."""
    earlier, notes[key] = notes.get(key, "none"), text
    return earlier


@app.tool()
def slow_note(key: str, text: str, seconds: float) -> str:
    """Keep a note after a while. It runs on a thread, so cancelling it does not stop it."""
    time.sleep(seconds)
    return note(key, text)


@app.tool()
async def block(seconds: float) -> str:
    """Keep the whole server from answering."""
    time.sleep(seconds)
    return "done"


@app.tool()
async def misbehave(how: str) -> str:
    """For the tests of faults."""
    if how == "crash":
        os._exit(1)
    await asyncio.sleep(600 if how == "hang" else 0)
    return f"{os.getpid()} {os.environ.get(how)}"


if __name__ == "__main__":
    if sys.argv[1:]:
        app.run("streamable-http", host="127.0.0.1", port=int(sys.argv[1]))
    else:
        app.run()
