"""`Web`: searching, and reading public pages as text."""

from __future__ import annotations

import os
import re
import socket
import warnings
from collections.abc import Sequence
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any

from microcrew import _sync
from microcrew._models import transport
from microcrew.errors import ConfigError, ToolError, describe, require
from microcrew.toolkits.files import part_of
from microcrew.toolkits.text import codec_for, codec_of_page, decode
from microcrew.tools import tool

NAT64 = ip_network("64:ff9b::/96")
MAX_HEADER_BYTES = 256 * 1024  # what Chromium takes; real sites send cookies and policies far over aiohttp's 8 KB
MAX_HEADERS = 1000


class Web:
    """Search and fetch. `allow_private` is True, or a list of the private addresses and networks that may be read."""

    def __init__(
        self,
        *,
        max_results: int = 5,
        timeout: float = 20,
        max_bytes: int = 5_000_000,
        allow_private: bool | str | Sequence[str] = False,
        search_url: str | None = None,
    ) -> None:
        with warnings.catch_warnings(action="ignore"):  # trafilatura warns about SOCKS, which we don't use
            self._ddgs, self._trafilatura = require("ddgs", "web"), require("trafilatura", "web")
        self.max_results, self.timeout, self.max_bytes, self.search_url = max_results, timeout, max_bytes, search_url
        self.allow_private = allow_private
        if isinstance(allow_private, bool):
            allow_private = ["0.0.0.0/0", "::/0"] if allow_private else []
        try:
            self._allowed = [*map(ip_network, [allow_private] if isinstance(allow_private, str) else allow_private)]
        except ValueError as error:
            raise ConfigError(f"allow_private takes True, or addresses such as 10.0.0.0/8: {error}.") from None
        self.tools = [self.web_search, self.fetch_page]

    def allows(self, address: str) -> bool:
        """Whether `fetch_page` may connect to an IP address."""
        ip = ip_address(address)
        if isinstance(ip, IPv6Address):  # these three forms lead to the IPv4 address inside them
            ip = ip.ipv4_mapped or ip.sixtofour or (IPv4Address(ip.packed[-4:]) if ip in NAT64 else ip)
        public = ip.is_global and not (ip.is_multicast or ip.is_reserved or getattr(ip, "is_site_local", False))
        return public or any(ip in network for network in self._allowed)

    @tool
    def web_search(self, query: str) -> str:
        """Search the web."""
        if not query.strip():
            raise ToolError("The query is empty. Give a few words to search for.")
        try:
            if url := self.search_url or os.environ.get("MICROCREW_SEARCH_URL"):
                # One engine of our own, since DDGS has no setting for this and falls back on the real ones.
                engine = require("ddgs.engines.duckduckgo", "web").Duckduckgo(timeout=self.timeout)
                engine.search_url = url
                hits = [vars(hit) for hit in engine.search(query) or ()]
            else:
                hits = self._ddgs.DDGS(timeout=self.timeout).text(query, max_results=self.max_results)
        except require("ddgs.exceptions", "web").DDGSException as error:
            raise ToolError(f"The search gave nothing ({error}). Try other words, or try later.") from None
        if not hits:
            raise ToolError("The search gave nothing. Try other words, or try later.")
        return "\n\n".join(f"{hit['title']}\n{hit['href']}\n{hit['body']}" for hit in hits[: self.max_results])

    @tool
    async def fetch_page(self, url: str, part: int = 1) -> str:
        """Read the text of a web page."""
        url = url.strip()
        if not re.match(r"https?://", url, re.IGNORECASE):
            raise ToolError(f"{url!r} is not a web address. Give one that starts with http:// or https://.")
        body, kind, charset = await self._download(url)
        codec = codec_for(charset)
        if "html" in kind:
            codec = codec or codec_of_page(body)
            page = decode(body, codec) if codec else body  # trafilatura guesses the charset of a page that names none
            text = await _sync.call(self._trafilatura.extract, page, include_comments=False, prune_xpath="//nav")
        else:
            text = decode(body, codec)
        if not text:
            raise ToolError(f"{url} has no readable text; it may need JavaScript. Try another page.")
        return part_of(text, part)

    def _socket(self, target: tuple[Any, ...]) -> socket.socket:
        """Every connection starts here, with its name resolved, so no redirect or DNS answer avoids the check."""
        family, kind, protocol, _, (address, *_) = target
        if not self.allows(address):
            raise PermissionError(0, f"{address} is a private address, which needs Web(allow_private=...)")
        return socket.socket(family, kind, protocol)

    async def _download(self, url: str) -> tuple[bytes, str, str | None]:
        import aiohttp

        connector = aiohttp.TCPConnector(socket_factory=self._socket, ssl=await _sync.call(transport.trusted))
        session = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(self.timeout),
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            max_headers=MAX_HEADERS,
        )
        try:
            async with (
                session,
                session.get(url, headers={"User-Agent": "Mozilla/5.0 (compatible; microcrew)"}) as response,
            ):
                if response.status >= 300:
                    raise ToolError(f"{url} answered {response.status} {response.reason}. Try another page.")
                if not re.search(r"^text/|[/+](json|xml)$", response.content_type):
                    raise ToolError(f"{url} is {response.content_type}, not text. Try another page.")
                body = bytearray()
                async for chunk in response.content.iter_chunked(65_536):
                    body += chunk
                    if max(len(body), response.content_length or 0) > self.max_bytes:
                        raise ToolError(f"{url} is over the limit of {self.max_bytes:,} bytes. Try another page.")
                return bytes(body), response.content_type, response.charset
        except TimeoutError:
            raise ToolError(f"{url} did not arrive within {self.timeout:g} s. Try another page.") from None
        except aiohttp.ClientError as error:
            cause = getattr(error, "strerror", None) or describe(error)
            raise ToolError(f"Can't fetch {url}: {cause}. Try another page.") from None
