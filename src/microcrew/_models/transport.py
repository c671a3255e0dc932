"""Posting a request and reading the reply, over aiohttp or through a provider's own SDK."""

from __future__ import annotations

import asyncio
import functools
import importlib
import inspect
import ipaddress
import json
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qsl, urlsplit

from microcrew._models.failures import Failure
from microcrew._models.providers import Provider
from microcrew.errors import ConfigError, describe

if TYPE_CHECKING:
    from microcrew._models.llm import Address

from_json = json.JSONDecoder(strict=False).decode  # models leave line breaks in strings
MAX_REPLY = 32 * 2**20  # bytes, after decompression
CONNECT = 20.0  # seconds
_PROXIES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")
VARIABLES = (*_PROXIES, *map(str.upper, _PROXIES), "SSL_CERT_FILE", "SSL_CERT_DIR")
_TRUSTS_NOBODY = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # plain HTTP is spared the loading of certificates


@dataclass
class Response:
    """A response whose body has not been read."""

    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    @classmethod
    def of(cls, status: int, body: bytes) -> Response:
        async def chunks() -> AsyncIterator[bytes]:
            yield body

        return cls(status, {}, chunks())

    @property
    def is_stream(self) -> bool:
        kind = self.headers.get("content-type", "")
        return self.status == 200 and ("event-stream" in kind or "ndjson" in kind)

    async def text(self) -> str:
        body = bytearray()
        async for chunk in self.chunks:
            body += chunk
            self._check(len(body))
        return body.decode("utf-8-sig", "replace")

    async def pieces(self) -> AsyncIterator[Any]:
        """Each JSON value of a stream, be it of server-sent events or of lines."""
        async for line in self._lines():
            data = line.removeprefix(b"data:").strip()
            if data == b"[DONE]":
                yield {"done": True}
            elif data.startswith((b"{", b"[")):
                yield from_json(data.decode(errors="replace"))

    async def _lines(self) -> AsyncIterator[bytearray]:
        # The SDKs' client has no limit on a line, and also ends one at U+2028, which JSON may hold.
        held, size = bytearray(), 0
        async for chunk in self.chunks:
            size += len(chunk)
            self._check(size)
            held += chunk
            if b"\n" in chunk:
                *lines, held = held.split(b"\n")
                for line in lines:
                    yield line
        yield held

    def _check(self, size: int) -> None:
        if size > MAX_REPLY:
            limit = f"{MAX_REPLY // 2**20} MiB, the limit for a reply"
            raise Failure("fatal", f"answered {self.status} with more than {limit}")


class Unreachable(Exception):
    """The connection failed. Its cause may hold a key, so only `as_failure` is fit to be shown."""

    def as_failure(self, url: str, scrub: Callable[[str], str]) -> Failure:
        error: BaseException = self
        while error.__cause__ and not isinstance(error, OSError):
            error = error.__cause__
        message = f"lost its connection to {url} ({scrub(describe(error))[:300]})"
        if isinstance(error, ssl.CertificateError):
            return Failure("fatal", f"{message}. If you trust that server, set SSL_CERT_FILE to its authority's file")
        return Failure("transient", message)


class PlainClient:
    """Posts with aiohttp. Neither kind of client follows a redirect, so a key goes to one address only."""

    def __init__(self, provider: Provider, url: str, tls: ssl.SSLContext, proxy: str | None) -> None:
        import aiohttp

        self._errors = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, ConnectionError)
        self._session = aiohttp.ClientSession(
            # llama.cpp closes the connection after a streamed reply, without saying so.
            connector=aiohttp.TCPConnector(limit=0, ssl=tls, force_close=provider.embedded),
            timeout=aiohttp.ClientTimeout(sock_connect=CONNECT),
            cookie_jar=aiohttp.DummyCookieJar(),
            proxy=proxy,
        )
        self.close = self._session.close

    @asynccontextmanager
    async def post(self, endpoint: str, headers: dict[str, str], body: bytes) -> AsyncIterator[Response]:
        try:
            async with self._session.post(endpoint, data=body, headers=headers, allow_redirects=False) as response:
                yield Response(response.status, response.headers, response.content.iter_any())
        except self._errors as error:
            raise Unreachable from error


class SdkClient:
    """Posts through a provider's own SDK, with its retries off."""

    def __init__(self, provider: Provider, url: str, tls: ssl.SSLContext, proxy: str | None) -> None:
        from http.cookiejar import CookieJar

        import aiohttp

        class NoCookies(CookieJar):
            def extract_cookies(self, *_: Any, **__: Any) -> None:
                """Looking for them is a tenth of a request's work."""

        module, _, client_class = provider.sdk.partition(".")
        sdk = importlib.import_module(module)
        limits = type(sdk.DEFAULT_CONNECTION_LIMITS)
        self._httpx = importlib.import_module(limits.__module__)  # httpx or its fork, whichever this SDK uses
        self._errors = (sdk.APIError, self._httpx.HTTPError, aiohttp.ClientError, aiohttp.http.HttpProcessingError)
        http_client = sdk.DefaultAioHttpClient(
            limits=limits(max_connections=100_000),  # to two of the SDKs, None means 100
            verify=tls,
            proxy=proxy,
            cookies=NoCookies(),
            trust_env=False,
            follow_redirects=False,
            event_hooks={"response": [_pass_as_success]},
        )
        self._no_key = no_key(sdk, provider)
        self._client = getattr(sdk, client_class)(
            base_url=url,
            api_key="none",
            http_client=http_client,
            timeout=sdk.Timeout(None, connect=CONNECT),
            max_retries=0,
        )
        self.close = self._client.close
        # CrewAI pins an Anthropic SDK from before `content`.
        self._body_argument = "content" if "content" in inspect.signature(self._client.post).parameters else "body"

    @asynccontextmanager
    async def post(self, endpoint: str, headers: dict[str, str], body: bytes) -> AsyncIterator[Response]:
        options = {"headers": self._no_key | headers}
        try:
            response = await self._client.post(
                endpoint, cast_to=self._httpx.Response, stream=True, options=options, **{self._body_argument: body}
            )
            try:
                yield Response(response.extensions["status"], dict(response.headers.items()), response.aiter_bytes())
            finally:
                await response.aclose()
        except self._errors as error:
            raise Unreachable from error


def no_key(sdk: Any, provider: Provider) -> dict[str, Any]:
    """Given no key, an SDK would take the one in the environment. So it gets a false one, which these headers drop."""
    return dict.fromkeys(filter(None, ("Authorization", provider.key_header)), sdk.Omit())


def sdk_client(sdk: Any, client_class: str, address: Address) -> Any:
    """A client for an SDK's own methods. It never tries again, since that could make a second batch."""
    settings = {"verify": trusted(), "proxy": proxy_for(address.url), "trust_env": False, "follow_redirects": False}
    return getattr(sdk, client_class)(
        base_url=address.url,
        api_key="none",
        default_query=dict(parse_qsl(urlsplit(address.full_url).query)),
        http_client=sdk.DefaultAsyncHttpxClient(**settings),
        timeout=sdk.Timeout(600, connect=CONNECT),
        max_retries=0,
    )


async def _pass_as_success(response: Any) -> None:
    """An SDK reads an error's body whole, whatever its size. This way it hands over every response unread."""
    response.extensions["status"], response.status_code = response.status_code, 200


HttpClient = PlainClient | SdkClient
_clients: dict[asyncio.AbstractEventLoop, tuple[dict[Any, HttpClient], AsyncGenerator[None, None]]] = {}


def network_settings() -> tuple[str | None, ...]:
    """A client is kept for each value of these."""
    return tuple(map(os.environ.get, VARIABLES))


async def client_for(provider: Provider, address: Address, network: tuple[str | None, ...]) -> HttpClient:
    """The running loop's client for an address. It is closed when that loop shuts down."""
    loop = asyncio.get_running_loop()
    if loop not in _clients:
        _clients[loop] = ({}, _close_at_shutdown(loop))
        await anext(_clients[loop][1])
    clients, key = _clients[loop][0], (provider.name, address.url, network)
    if key not in clients:
        proxy = None if provider.self_hosted and address.on_this_machine else proxy_for(address.url)
        secure = address.url.startswith("https") or (proxy or "").startswith("https")
        kind = SdkClient if provider.sdk else PlainClient
        clients[key] = kind(provider, address.url, trusted() if secure else _TRUSTS_NOBODY, proxy)
    return clients[key]


async def _close_at_shutdown(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    # A loop's only shutdown hook is that it finalises its async generators.
    try:
        yield
    finally:
        for client in _clients.pop(loop)[0].values():
            await client.close()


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


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names for an address."""
    from urllib.request import getproxies, proxy_bypass

    parts, proxies = urlsplit(url), getproxies()
    proxy = proxies.get(parts.scheme) or proxies.get("all")
    if not proxy or proxy_bypass(parts.netloc):
        return None
    for exempt in proxies.get("no", "").split(","):  # urllib, aiohttp and httpx know no ranges, as curl does
        with suppress(ValueError):
            if ipaddress.ip_address(parts.hostname or "") in ipaddress.ip_network(exempt.strip(), strict=False):
                return None
    if proxy.startswith("socks"):
        raise ConfigError(f"Can't reach {url} by a SOCKS proxy. Set HTTPS_PROXY to an HTTP one, or set NO_PROXY.")
    return proxy if "://" in proxy else f"http://{proxy}"
