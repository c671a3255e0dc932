"""An MCP server made with the official SDK. Its argument is `stdio`, or a listening socket for streamable HTTP."""

import base64
import io
import os
import sys

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import BlobResourceContents, CallToolResult, EmbeddedResource, ListToolsResult, TextContent
from PIL import Image as Pillow


class Paged(MCPServer):
    async def _handle_list_tools(self, context, params):
        tools, start = await self.list_tools(), int((params and params.cursor) or 0)
        return ListToolsResult(
            tools=tools[start : start + 2], next_cursor=str(start + 2) if tools[start + 2 :] else None
        )


server = Paged("test", log_level="CRITICAL")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool()
def refuse() -> str:
    raise ToolError(f"The shop is closed to {os.environ.get('SHOP_KEY', 'all')}.")


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def authorization(context: Context) -> str:
    return context.request_context.request.headers.get("authorization", "none")


@server.tool()
def picture(damaged: bool = False):
    png = io.BytesIO()
    Pillow.new("RGB", (8, 8), "red").save(png, "PNG")
    return ["A dot:", Image(data=b"dot" if damaged else png.getvalue(), format="png")]


@server.tool()
def file(path: str, kind: str):
    with open(path, "rb") as opened:
        blob = base64.b64encode(opened.read()).decode()
    resource = BlobResourceContents(uri="shop://file", mime_type=kind, blob=blob)
    return CallToolResult(content=[EmbeddedResource(resource=resource)], structured_content={"blob": blob})


@server.tool()
def orders(text: str):
    return CallToolResult(content=[TextContent(text=text)], structured_content={"orders": ["A-17", "B-4"]})


@server.tool()
def names() -> list[str]:
    return ["Ada", "7"]


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def crash() -> None:
    os._exit(1)


@server.tool()
async def hang() -> None:
    await anyio.sleep_forever()


for odd in ("shop.list", "shop_list", "shop/list", "x" * 80):
    server.add_tool((lambda name: lambda: name)(odd), name=odd)

if sys.argv[1] == "stdio":
    server.run()
else:
    uvicorn.run(server.streamable_http_app(), fd=int(sys.argv[1]), log_level="critical")
