"""Tools from an MCP server, over stdio or HTTP. Needs the `mcp` extra."""

import asyncio
import contextlib
import importlib.util
import json
import re
from collections.abc import AsyncIterator, Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, TypedDict, Unpack, get_args

from warmloop.errors import ConfigError
from warmloop.records.base import digest
from warmloop.records.messages import Media, MediaType
from warmloop.records.model import ToolSpec
from warmloop.records.plan import ToolRule
from warmloop.tools import ToolContext, ToolError, make_rule

if TYPE_CHECKING:
    from mcp import Client
    from mcp_types import Tool

CONNECT_TIMEOUT = 60
MAX_PAGES = 100


class ServerOptions(TypedDict, total=False):
    prefix: str
    """Put before each tool's name, where two servers would clash."""
    only: Collection[str]
    idempotent: bool | Collection[str]
    """All tools or the named ones. A server's own hints are not trusted."""
    approval: bool | Collection[str]
    timeout: float


class MCPServer:
    """A worker lists the tools once a connection. A run pins them, and later changes do not reach it."""

    def __init__(
        self,
        connect: Callable[[], contextlib.AbstractAsyncContextManager["Client"]],
        secrets: Sequence[str],
        options: ServerOptions,
    ) -> None:
        if importlib.util.find_spec("mcp") is None:
            raise ConfigError("MCP tools need the mcp extra: install warmloop[mcp]")
        if unknown := options.keys() - ServerOptions.__annotations__.keys():
            raise ConfigError(f"MCPServer has no option {', '.join(sorted(unknown))}")
        self._connect, self._secrets, self._options = connect, secrets, options
        self._session: asyncio.Task[None] | None = None
        self._ready: asyncio.Future[dict[str, _RemoteTool]]

    @classmethod
    def stdio(
        cls, command: str, *args: str, env: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        """Each worker starts the server as its own process."""

        def connect() -> "Client":
            from mcp import Client, StdioServerParameters

            return Client(StdioServerParameters(command=command, args=list(args), env=dict(env or {})))

        return cls(connect, list((env or {}).values()), options)

    @classmethod
    def http(
        cls, url: str, *, headers: Mapping[str, str] | None = None, **options: Unpack[ServerOptions]
    ) -> Self:
        @contextlib.asynccontextmanager
        async def connect() -> AsyncIterator["Client"]:
            import httpx2
            from mcp import Client
            from mcp.client.streamable_http import streamable_http_client

            # The tool's own timeout bounds a read.
            async with (
                httpx2.AsyncClient(
                    headers=dict(headers or {}), timeout=httpx2.Timeout(30, read=None)
                ) as http,
                Client(streamable_http_client(url, http_client=http)) as client,
            ):
                yield client

        return cls(connect, [word for value in (headers or {}).values() for word in value.split()], options)

    def secrets(self) -> Sequence[str]:
        return self._secrets

    async def list_tools(self) -> Sequence["_RemoteTool"]:
        return list((await self._tools()).values())

    async def find_tool(self, name: str) -> "_RemoteTool | None":
        return (await self._tools()).get(name)

    async def aclose(self) -> None:
        session, self._session = self._session, None
        if session:
            session.cancel()
            await asyncio.wait([session])

    async def _tools(self) -> dict[str, "_RemoteTool"]:
        if self._session is None or self._session.done():
            self._ready = asyncio.get_running_loop().create_future()
            self._session = asyncio.create_task(self._hold(self._ready))
        return await asyncio.shield(self._ready)

    async def _hold(self, ready: "asyncio.Future[dict[str, _RemoteTool]]") -> None:
        """The SDK wants a connection opened and closed in one task, and many activities share it."""
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT) as limit, self._connect() as client:
                ready.set_result(self._wrap(client, await _list(client)))
                limit.reschedule(None)
                await asyncio.Future()
        except Exception as error:
            while isinstance(error, ExceptionGroup):
                error = error.exceptions[0]
            if not ready.done():
                problem = ConnectionError(f"The MCP server is not available: {type(error).__name__}: {error}")
                ready.set_exception(error if isinstance(error, ConfigError) else problem)
        finally:
            if not ready.done():
                ready.set_exception(ConnectionError("The MCP connection was closed"))

    def _wrap(self, client: "Client", listed: Sequence["Tool"]) -> dict[str, "_RemoteTool"]:
        options, offered = self._options, {tool.name for tool in listed}
        only, safe, guarded = (
            _named(options.get("only", True), offered),
            _named(options.get("idempotent", False), offered),
            _named(options.get("approval", False), offered),
        )
        tools = {}
        for tool in listed:
            if tool.name in only:
                name = _portable(options.get("prefix", "") + tool.name)
                # Sorted, since a server may give the same schema in another order after a restart.
                schema = json.dumps(
                    tool.input_schema, sort_keys=True, ensure_ascii=False, separators=(",", ":")
                )
                rule = make_rule(
                    name,
                    idempotent=tool.name in safe,
                    approval=tool.name in guarded,
                    timeout=options.get("timeout"),
                )
                spec = ToolSpec(name=name, description=tool.description or "", parameters=schema)
                tools[name] = _RemoteTool(spec, rule, tool.name, client, self._session)
        return tools


@dataclass(frozen=True, slots=True)
class _RemoteTool:
    spec: ToolSpec
    rule: ToolRule
    remote_name: str
    client: "Client"
    session: "asyncio.Task[None] | None"

    async def invoke(self, arguments: str, context: ToolContext) -> Sequence[str | Media]:
        from mcp import MCPError
        from mcp_types import CONNECTION_CLOSED

        try:
            values = dict(json.loads(arguments.strip() or "{}"))
        except (ValueError, TypeError):
            raise ToolError("Bad arguments: they must be one JSON object") from None
        try:
            result = await self.client.call_tool(self.remote_name, values)
        except MCPError as error:
            if error.code != CONNECTION_CLOSED:
                raise
            # The next call connects again. This one is not repeated, as it may have had its effect.
            if self.session:
                self.session.cancel()
                await asyncio.wait([self.session])
            raise ToolError("The connection to the tool's server closed: outcome unknown.") from None
        parts = [_part(block) for block in result.content] or [json.dumps(result.structured_content)]
        if result.is_error:
            raise ToolError("\n".join(part for part in parts if isinstance(part, str)))
        return [
            part if index == 0 or not isinstance(part, str) else f"\n{part}"
            for index, part in enumerate(parts)
        ]


async def _list(client: "Client") -> list["Tool"]:
    tools: list[Tool] = []
    cursor = None
    for _ in range(MAX_PAGES):
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if (cursor := page.next_cursor) is None:
            return tools
    raise ConfigError(f"The MCP server lists over {MAX_PAGES} pages of tools")


def _named(choice: bool | Collection[str], offered: set[str]) -> set[str]:
    if isinstance(choice, bool):
        return offered if choice else set()
    wanted = {choice} if isinstance(choice, str) else set(choice)
    # A misspelt name under `approval` would leave that tool unguarded.
    if missing := wanted - offered:
        raise ConfigError(f"The MCP server has no tool {', '.join(sorted(missing))}")
    return wanted


def _portable(name: str) -> str:
    """MCP allows names that vendors do not. The digest keeps two such names apart."""
    plain = re.sub(r"^(?=[^A-Za-z_])|[^A-Za-z0-9_-]", "_", name)
    return name if plain == name and len(name) <= 64 else f"{plain[:57]}_{digest(name)[:6]}"


def _part(block: Any) -> str | Media:
    inner = getattr(block, "resource", block)
    if (text := getattr(inner, "text", None)) is not None:
        return str(text)
    data, kind = (
        getattr(inner, "data", None) or getattr(inner, "blob", None),
        getattr(inner, "mime_type", None),
    )
    if data and kind in get_args(MediaType):
        return Media(media_type=kind, data=data)
    return (
        f"[{kind} content that a model cannot take]"
        if data
        else str(block.model_dump_json(exclude_none=True))
    )
