"""Posting a request and reading the reply, over aiohttp or through a provider's own SDK."""

from __future__ import annotations

import asyncio
import functools
import importlib
import json
import os
import ssl
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from microcrew.models.failures import Failure
from microcrew.models.providers import LOCAL
from microcrew.records.errors import ConfigError, describe

if TYPE_CHECKING:
    from microcrew.models.route import Route

MAX_REPLY = 32 * 2**20  # bytes, after decompression
CONNECT = 20.0  # seconds
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR")  # a client is kept for each value

Response = tuple[int, Mapping[str, str], AsyncIterator[bytes]]
_clients: dict[asyncio.AbstractEventLoop, tuple[dict[Any, Any], AsyncGenerator[None, None]]] = {}


async def client_for(route: Route) -> Any:
    """The running loop's client for a route. It is closed when that loop shuts down."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        _clients[loop] = ({}, _close_at_shutdown(loop))
        await anext(_clients[loop][1])
    clients, key = _clients[loop][0], (route.provider.name, route.url, route.key, route.network)
    if key not in clients:
        clients[key] = _new_client(route)
    return clients[key]


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    # A loop's only shutdown hook is that it finalises its async generators.
    try:
        yield
    finally:
        for client in _clients.pop(loop)[0].values():
            await client.close()


def _new_client(route: Route) -> Any:
    proxy = _proxy(route)
    secure = route.url.startswith("https") or (proxy or "").startswith("https")
    tls = trusted() if secure else _TRUSTS_NOBODY
    if not route.provider.sdk:
        import aiohttp

        return aiohttp.ClientSession(
            # llama.cpp closes the connection after a streamed reply, without saying so.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, force_close=route.provider is LOCAL),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            proxy=proxy,
        )
    sdk = importlib.import_module(route.provider.name)
    limits = type(sdk.DEFAULT_CONNECTION_LIMITS)(max_connections=100_000)  # to two of the SDKs, None means 100
    hooks = {"response": [_pass_as_success]}
    http = sdk.DefaultAioHttpClient(
        limits=limits, verify=tls, proxy=proxy, trust_env=False, follow_redirects=False, event_hooks=hooks
    )
    # Given no key at all, an SDK would send the one in the environment.
    settings = {"api_key": route.key or "none", "timeout": sdk.Timeout(None, connect=CONNECT), "max_retries": 0}
    return getattr(sdk, route.provider.sdk)(base_url=route.url, http_client=http, **settings)


async def _pass_as_success(response: Any) -> None:
    """An SDK reads an error's body whole, whatever its size. This way it hands over every response unread."""
    response.extensions["status"], response.status_code = response.status_code, 200


_TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # plain HTTP is spared the loading of certificates


def trusted() -> ssl.SSLContext:
    """The roots that SSL_CERT_FILE or SSL_CERT_DIR names, or else certifi's."""
    return _tls(os.environ.get("SSL_CERT_FILE"), os.environ.get("SSL_CERT_DIR"))


@functools.cache
def _tls(file: str | None, folder: str | None) -> ssl.SSLContext:
    import certifi

    try:
        return ssl.create_default_context(cafile=file or (None if folder else certifi.where()), capath=folder or None)
    except OSError as error:
        raise ConfigError(f"Can't read certificates from {file or folder}: {error}. Check SSL_CERT_FILE.") from error


def _proxy(route: Route) -> str | None:
    from urllib.request import getproxies, proxy_bypass

    url, proxies = urlsplit(route.url), getproxies()
    proxy = proxies.get(url.scheme) or proxies.get("all")
    here = route.provider.at_home and url.hostname in ("127.0.0.1", "::1", "localhost")
    if not proxy or here or proxy_bypass(url.netloc):
        return None
    if proxy.startswith("socks"):
        raise ConfigError(f"{route.name} can't use a SOCKS proxy. Set HTTPS_PROXY to an HTTP one, or set NO_PROXY.")
    return proxy if "://" in proxy else f"http://{proxy}"


def post(client: Any, route: Route, body: bytes) -> AbstractAsyncContextManager[Response]:
    """The status, the headers and the unread body. A redirect is not followed, so a key goes to one address only."""
    return (_post_by_sdk if route.provider.sdk else _post_by_aiohttp)(client, route, body)


@asynccontextmanager
async def _post_by_aiohttp(session: Any, route: Route, body: bytes) -> AsyncIterator[Response]:
    import aiohttp

    try:
        async with session.post(route.endpoint, data=body, headers=route.headers, allow_redirects=False) as response:
            yield response.status, response.headers, response.content.iter_any()
    except (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError) as error:
        raise _unreachable(route, error) from None


@asynccontextmanager
async def _post_by_sdk(client: Any, route: Route, body: bytes) -> AsyncIterator[Response]:
    import aiohttp

    sdk = importlib.import_module(route.provider.name)
    httpx = importlib.import_module("httpx" if route.provider.name == "groq" else "httpx2")
    try:
        options = {"headers": route.headers}
        response = await client.post(route.endpoint, cast_to=httpx.Response, content=body, stream=True, options=options)
        try:
            yield response.extensions["status"], dict(response.headers.items()), response.aiter_raw()
        finally:
            await response.aclose()
    except (sdk.APIError, httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError) as error:
        raise _unreachable(route, error) from None


def _unreachable(route: Route, error: BaseException) -> Failure:
    while error.__cause__ and not isinstance(error, OSError):
        error = error.__cause__
    message = f"lost its connection to {route.url} ({route.scrub(describe(error))[:300]})"
    if isinstance(error, ssl.CertificateError):
        return Failure("fatal", f"{message}. If you trust that server, set SSL_CERT_FILE to its authority's file")
    return Failure("transient", message)


async def read(response: Response, on_piece: Callable[[Any], None]) -> str | None:
    """A reply's text. If the reply is a stream, each of its JSON pieces goes to `on_piece` instead."""
    status, headers, chunks = response
    kind = headers.get("content-type", "")
    streamed = status == 200 and ("event-stream" in kind or "ndjson" in kind)
    # Unpacked here, since a client would unpack all of a chunk before its size could be checked.
    packed = zlib.decompressobj(zlib.MAX_WBITS | 32) if headers.get("content-encoding") in ("gzip", "deflate") else None
    held, size = bytearray(), 0
    async for chunk in chunks:
        chunk = packed.decompress(chunk, MAX_REPLY - size + 1) if packed else chunk
        if (size := size + len(chunk)) > MAX_REPLY:
            raise Failure("fatal", f"answered {status} with more than {MAX_REPLY // 2**20} MiB, the limit for a reply")
        held += chunk
        if streamed and b"\n" in chunk:
            *lines, held = held.split(b"\n")
            for line in lines:
                _feed(line, on_piece)
    if not streamed:
        return held.decode("utf-8-sig", "replace")
    _feed(held, on_piece)
    return None


def _feed(line: bytearray, on_piece: Callable[[Any], None]) -> None:
    data = line.removeprefix(b"data:").strip()
    if data.startswith((b"{", b"[")):
        on_piece({"done": True} if data == b"[DONE]" else json.loads(data.decode(errors="replace"), strict=False))
