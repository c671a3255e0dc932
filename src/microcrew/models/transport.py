"""Posting a request and reading the reply, over aiohttp or through a provider's own SDK."""

from __future__ import annotations

import asyncio
import functools
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import TYPE_CHECKING, Any

from microcrew.models.failures import Failure

if TYPE_CHECKING:
    import ssl

    from microcrew.models.route import Route

MAX_REPLY = 32 * 2**20  # bytes
OnPiece = Callable[[Any], None] | None
Response = tuple[int, Mapping[str, str], str | None]  # no text if it was streamed

_clients: dict[asyncio.AbstractEventLoop, tuple[dict[Any, Any], AsyncGenerator[None, None]]] = {}


async def client(key: Any, make: Callable[[], Any]) -> Any:
    """The running loop's client for a key. It is closed when that loop shuts down."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        _clients[loop] = ({}, _close_at_shutdown(loop))
        await anext(_clients[loop][1])
    clients = _clients[loop][0]
    if key not in clients:
        clients[key] = make()
    return clients[key]


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    # A loop's only shutdown hook is that it finalises its async generators.
    try:
        yield
    finally:
        for open_client in _clients.pop(loop)[0].values():
            await open_client.close()


@functools.cache
def tls() -> ssl.SSLContext:
    import ssl

    import certifi

    return ssl.create_default_context(cafile=certifi.where())


async def post(route: Route, body: bytes, on_piece: OnPiece) -> Response:
    """If the reply is a stream, each of its JSON pieces goes to `on_piece`."""
    return await (_post_by_groq if route.provider.sdk else _post_by_aiohttp)(route, body, on_piece)


async def _post_by_aiohttp(route: Route, body: bytes, on_piece: OnPiece) -> Response:
    import aiohttp

    def make() -> aiohttp.ClientSession:
        connector = aiohttp.TCPConnector(limit=0, ssl=tls() if route.url.startswith("https") else True)
        return aiohttp.ClientSession(
            connector=connector, timeout=aiohttp.ClientTimeout(), cookie_jar=aiohttp.DummyCookieJar()
        )

    session = await client(route.url, make)
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {route.key}"} if route.key else {})
    try:
        async with session.post(route.url + route.provider.path, data=body, headers=headers) as response:
            return await _read(response.status, response.headers, response.content.iter_any(), on_piece)
    except (aiohttp.ClientError, ConnectionError) as error:
        raise Failure("transient", f"could not be reached: {error!r}") from None


async def _post_by_groq(route: Route, body: bytes, on_piece: OnPiece) -> Response:
    import groq
    import httpx

    def make() -> groq.AsyncGroq:
        http = groq.DefaultAioHttpClient(limits=httpx.Limits(max_connections=None, max_keepalive_connections=None))
        return groq.AsyncGroq(api_key=route.key, base_url=route.url, max_retries=0, timeout=None, http_client=http)

    sdk = await client((route.url, route.key), make)
    try:
        options = {"headers": {"Content-Type": "application/json"}}
        response = await sdk.post(
            route.provider.path, cast_to=httpx.Response, content=body, stream=True, options=options
        )
        try:
            return await _read(response.status_code, response.headers, response.aiter_bytes(), on_piece)
        finally:
            await response.aclose()
    except groq.APIStatusError as error:
        return error.status_code, error.response.headers, error.response.text
    except (groq.APIConnectionError, httpx.HTTPError) as error:
        raise Failure("transient", f"could not be reached: {error.__cause__ or error!r}") from None


async def _read(status: int, headers: Mapping[str, str], chunks: AsyncIterator[bytes], on_piece: OnPiece) -> Response:
    streamed = status == 200 and any(kind in headers.get("content-type", "") for kind in ("event-stream", "ndjson"))
    held, size = bytearray(), 0
    async for chunk in chunks:
        if (size := size + len(chunk)) > MAX_REPLY:
            raise Failure("fatal", f"sent a reply of more than {MAX_REPLY // 2**20} MiB")
        held += chunk
        if on_piece and streamed and b"\n" in chunk:
            *lines, held = held.split(b"\n")
            for line in lines:
                if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                    on_piece(json.loads(data.decode(errors="replace")))
    return status, headers, None if on_piece and streamed else held.decode(errors="replace")
