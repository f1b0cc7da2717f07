"""A real MCP server. Arguments: the order of its tools, and a port to serve HTTP on instead of stdio."""

import asyncio
import os
import sys
from pathlib import Path

from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError

server = MCPServer("shop", log_level="WARNING")


def add(a: int, b: int) -> int:
    """Add."""
    return a + b


def fail() -> str:
    raise ToolError("Out of stock")


def photo() -> Image:
    return Image(data=b"\x89PNG\r\n\x1a\n", format="png")


def crash() -> str:
    os._exit(1)


async def wait(path: str) -> str:
    Path(f"{path}.reached").touch()
    while not Path(path).exists():
        await asyncio.sleep(0.02)
    return "waited"


async def grow(ctx: Context) -> str:
    server.add_tool(lambda: "new", name="aardvark")
    return "grown"


def header(ctx: Context) -> str:
    return str(ctx.headers.get("x-tenant"))


named = [
    ("add", add),
    ("fail", fail),
    ("shop.photo", photo),
    ("crash", crash),
    ("wait", wait),
    ("grow", grow),
    ("header", header),
]
for name, function in named[:: int(sys.argv[1])]:
    server.add_tool(function, name=name)
if sys.argv[2:]:
    server.run("streamable-http", host="127.0.0.1", port=int(sys.argv[2]))
else:
    server.run()
