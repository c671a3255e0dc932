"""`MCP`: the tools of a Model Context Protocol server, over stdio or streamable HTTP."""

from __future__ import annotations

import asyncio
import atexit
import base64
import functools
import json
import os
import re
import shlex
import tempfile
import threading
import zlib
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import IO, Any, Self

from microcrew import _sync
from microcrew._attachments import PDF, Attachment
from microcrew._values import as_text
from microcrew.errors import ConfigError, ToolError, describe, require
from microcrew.tools import TIMEOUT, Tool

MAX_PAGES = 1000


class MCP:
    """A server's tools. `target` is a URL, a command line, or the SDK's parameters for either.

    It connects when its tools are first read. A command gets only the environment variables that `env` names,
    and starts in the folder `cwd`.
    """

    def __init__(
        self,
        target: Any,
        *,
        env: Sequence[str] | dict[str, str] = (),
        cwd: str | Path | None = None,
        token_env: str | None = None,
        prefix: str = "",
        approve: bool = False,
        timeout: float = TIMEOUT,
        start_timeout: float = 60,
    ) -> None:
        self._sdk = require("mcp", "mcp")
        if isinstance(target, str) and re.match(r"https?://", target):
            target = require("mcp.client.session_group", "mcp").StreamableHttpParameters(url=target)
        elif isinstance(target, str):
            try:  # on Windows a backslash is part of a path
                target = shlex.split(target.replace("\\", "\\\\") if os.name == "nt" else target)
            except ValueError as error:
                raise ConfigError(f"MCP can't read the command line: {error}. Give it as a list.") from None
        if isinstance(target, list | tuple) and target:
            target = self._sdk.StdioServerParameters(command=str(target[0]), args=[*map(str, target[1:])], cwd=cwd)
        if not hasattr(target, "command") and not hasattr(target, "terminate_on_close"):
            raise ConfigError("MCP takes a URL, a command line, StdioServerParameters or StreamableHttpParameters.")
        self._target, self._env, self._token_env = target, [env] if isinstance(env, str) else env, token_env
        # Arguments, and a URL's path and query, often hold a key.
        self._name = getattr(target, "command", None) or re.split("[/?#]", target.url)[2].rpartition("@")[2]
        self.prefix, self.approve, self.timeout, self.start_timeout = prefix, approve, timeout, start_timeout
        self._lock, self._stack = threading.RLock(), ExitStack()
        self._connection: tuple[Any, Any] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @functools.cached_property
    def tools(self) -> list[Tool]:
        portal, client = self._connect()
        return [self._tool(listed) for listed in portal.call(self._list, client)]

    def close(self) -> None:
        """End the connection, and the server's process if we started it. A later call connects again."""
        with self._lock, suppress(Exception):  # a server that has gone needs no goodbye
            self._connection = None
            atexit.unregister(self.close)
            self._stack.close()

    def _connect(self) -> tuple[Any, Any]:
        """The client, on an event loop of its own, since the SDK must open and close it in one task."""
        with self._lock:
            if not self._connection:
                log = self._stack.enter_context(tempfile.TemporaryFile("a+", errors="replace"))  # noqa: SIM115
                portal = self._stack.enter_context(require("anyio.from_thread", "mcp").start_blocking_portal())
                atexit.register(self.close)
                try:
                    self._connection = (
                        portal,
                        self._stack.enter_context(portal.wrap_async_context_manager(self._client(log))),
                    )
                except Exception as error:
                    log.seek(0)
                    cause = f"{self._cause(error)}. {log.read()[-500:]}".strip()
                    self.close()
                    raise ConfigError(self._hide(f"Can't connect to the MCP server {self._name}: {cause}")) from None
            return self._connection

    @asynccontextmanager
    async def _client(self, log: IO[str]) -> AsyncIterator[Any]:
        target = self._target
        async with AsyncExitStack() as stack:
            if hasattr(target, "command"):
                given = self._env if isinstance(self._env, dict) else {name: _variable(name) for name in self._env}
                env = (target.env or {}) | {name: str(value) for name, value in given.items()}
                transport = self._sdk.stdio_client(target.model_copy(update={"env": env}), log)
            else:
                token = {"Authorization": f"Bearer {_variable(self._token_env)}"} if self._token_env else {}
                http = require("httpx2", "mcp").AsyncClient(headers=(target.headers or {}) | token, timeout=None)
                transport = require("mcp.client.streamable_http", "mcp").streamable_http_client(
                    target.url, http_client=await stack.enter_async_context(http), keep_open_on_network_error=True
                )
            async with asyncio.timeout(self.start_timeout):
                client = await stack.enter_async_context(self._sdk.Client(transport, read_timeout_seconds=self.timeout))
            yield client

    async def _list(self, client: Any) -> list[Any]:
        tools, cursor = dict[str, Any](), None
        try:
            async with asyncio.timeout(self.start_timeout):
                for _ in range(MAX_PAGES):
                    page = await client.list_tools(cursor=cursor)
                    tools |= {listed.name: listed for listed in page.tools}
                    if not (cursor := page.next_cursor):
                        return list(tools.values())
            raise ConfigError(f"its list has over {MAX_PAGES:,} pages")
        except Exception as error:
            raise ConfigError(f"The MCP server {self._name} gave no list of tools: {self._cause(error)}.") from None

    def _tool(self, listed: Any) -> Tool:
        async def call(**arguments: Any) -> Any:
            portal, client = connection = await _sync.call(self._connect)
            try:
                result = await asyncio.wrap_future(portal.start_task_soon(client.call_tool, listed.name, arguments))
            except Exception as error:
                gone = isinstance(error, self._sdk.ConnectionClosedError | self._sdk.SessionNotFoundError)
                if gone and self._connection is connection:
                    await _sync.call(self.close)
                raise ToolError(self._hide(f"The MCP server {self._name} failed: {self._cause(error)}.")) from None
            text, attachments = read_result(result)
            if result.is_error:
                raise ToolError(self._hide(text) or f"{listed.name} failed, and the server gave no reason.")
            if attachments:
                return [text, *attachments] if text else attachments
            return text or "Done."

        name = self.prefix + listed.name
        if not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):  # the checksum keeps a.b apart from a_b and a/b
            name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', name)[:57]}_{zlib.crc32(name.encode()) >> 8:06x}"
        schema = {"type": "object", "properties": {}} | listed.input_schema
        return Tool(name, listed.description or "", schema, call, approve=self.approve, timeout=self.timeout)

    def _cause(self, error: BaseException) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        return f"no answer within {self.start_timeout:g} s" if type(error) is TimeoutError else describe(error)

    def _hide(self, text: str) -> str:
        """A server's words, without the keys that we gave it."""
        given = self._env.values() if isinstance(self._env, dict) else map(os.environ.get, self._env)
        for secret in (*given, os.environ.get(self._token_env or "")):
            text = text.replace(str(secret).strip(), "***") if len(str(secret).strip()) >= 8 else text
        return text


def _variable(name: str) -> str:
    if name not in os.environ:
        raise ConfigError(f"the environment variable {name} is not set")
    return os.environ[name].strip()


# The result of an MCP server's tool, as text and attachments.


def read_result(result: Any) -> tuple[str, list[Attachment]]:
    """Its pictures and PDFs become attachments. Anything else that is not text, such as sound, is only named."""
    lines, attachments = [], []
    structured = as_text(result.structured_content) if result.structured_content else ""
    for block in result.content:
        content = getattr(block, "resource", block)
        if hasattr(content, "text"):
            lines.append(content.text)
            continue
        label = f"{block.type}: {getattr(content, 'uri', None) or content.mime_type}"
        encoded = getattr(content, "data", None) or getattr(content, "blob", None)
        if encoded:
            structured = structured.replace(json.dumps(encoded), json.dumps(f"[{label}]"))  # some servers repeat it
        if not (encoded and (content.mime_type or PDF).startswith(("image/", PDF, "application/octet-stream"))):
            lines.append(f"[{label}]")
            continue
        try:
            attachments.append(Attachment(base64.b64decode(encoded)))
        except ValueError as error:
            lines.append(f"[{label}, left out. {error}]")
    if structured and not _already_said(result.structured_content, lines):
        lines.append(structured)
    return "\n".join(lines), attachments


def _already_said(structured: Any, texts: list[str]) -> bool:
    """Whether the texts spell out the structured content, as the protocol advises a server to do."""
    values = [_json_or_text(text) for text in texts]
    if structured in values:
        return True
    if isinstance(structured, dict) and len(structured) == 1:
        ((key, value),) = structured.items()
        # SDKs put what is no object under "result", and give a list a text for each item.
        return value in texts or (key == "result" and bool(texts) and value in [*values, values, texts])
    return False


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
