"""A small MCP server, to stand in for your own."""

from mcp.server import MCPServer

app = MCPServer("warehouse", log_level="CRITICAL")
STOCK = {"bolts": 120, "nuts": 75, "washers": 310, "hinges": 18, "brackets": 42, "springs": 9}


@app.tool()
def count(item: str) -> int:
    """Units of an item in stock."""
    return STOCK.get(item, 0)


if __name__ == "__main__":
    app.run()
