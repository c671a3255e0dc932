"""The way to one model: its address and key, and one request along it."""

from __future__ import annotations

import asyncio
import base64
import importlib.util
import json
import os
import re
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import parse_qsl, unquote, urlsplit

from microcrew import bridge
from microcrew.models import providers, transport
from microcrew.models.failures import Failure, classify, is_error
from microcrew.models.llm import LLM
from microcrew.models.pacing import Limiter, Ticket
from microcrew.models.providers import GROQ, LOCAL, OLLAMA
from microcrew.records.errors import ConfigError, describe, require
from microcrew.records.messages import ModelRequest, Reply

OnText = Callable[[str], None] | None
_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass
class Account:
    """What this process has learnt about one model at one address with one key. All runs share it."""

    limiter: Limiter = field(default_factory=Limiter)
    has_tools: bool = True
    refused: set[str] = field(default_factory=set)  # optional keys of a request that are sent no more
    window: int = 0  # the largest that Ollama was asked for


_accounts: dict[tuple[str, str, str], Account] = {}


class Route:
    """An `LLM`, resolved against the environment at the start of a run."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.provider, self.model = provider, model = llm._target()
        self.name = f"{provider.name}:{model}".removesuffix(":").removeprefix("server:")
        url = (llm.base_url or os.environ.get(provider.url_variable, "")).strip() or provider.url
        keys = (llm._api_key, *(() if llm.base_url else map(os.environ.get, provider.key_variables)))
        self._aim(providers.ollama_url(url) if provider is OLLAMA else url, next(filter(None, map(_trim, keys)), ""))
        self.network = tuple(map(os.environ.get, transport.VARIABLES))
        # In a call's key. Stored runs depend on this staying as it is.
        settings = [llm.base_url and self.url, llm.temperature, llm.max_tokens, llm.tool_protocol]
        self.identity = json.dumps([self.name, *settings])
        self.issuer = f"{self.name} at {self.url}" if llm.base_url else self.name
        place = (self.endpoint, self.headers.get("Authorization", ""), model)
        self.account = _accounts.get(place) or _accounts.setdefault(place, Account())
        self.wire = importlib.import_module(f"microcrew.models.wires.{provider.wire}")

    def _aim(self, url: str, key: str) -> None:
        """Take the credentials out of an address, so that `self.url` is fit to be shown and stored."""
        login = found[1] if (found := re.search(r"://([^/?#]*)@", url)) else ""
        url, _, query = url.replace(f"{login}@" if login else "", "", 1).partition("?")
        path = self.provider.path
        # People give an address with the whole of the endpoint's own path, or with the part up to its version.
        self.url = url.rstrip("/").removesuffix(path).removesuffix("".join(path.partition("/v1")[:2]))
        self.key = key
        self.endpoint = self.url + path + (query and f"?{query}")
        basic = base64.b64encode(unquote(login).encode()).decode()
        self.headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
        if key or login:
            self.headers["Authorization"] = f"Bearer {key}" if key else f"Basic {basic}"
        secrets = (key, basic, query, unquote(login.rpartition(":")[2]), *(value for _, value in parse_qsl(query)))
        self._secrets = [secret for secret in secrets if len(secret) > 5]

    def scrub(self, text: str) -> str:
        """A text without this route's credentials, or those of any address in it."""
        for secret in self._secrets:
            text = text.replace(secret, "***")
        return re.sub(r"://[^/\s@]{1,500}@", "://", text)

    @property
    def by_text(self) -> bool:
        """Whether tools go by the text protocol."""
        if self.llm.tool_protocol != "auto":
            return self.llm.tool_protocol == "text"
        return self.provider is LOCAL or not self.account.has_tools

    @property
    def hint(self) -> str:
        """The end of any error's message, if the model's name seems to lack its prefix."""
        meant = self.provider is GROQ and self.model == self.llm.model and providers.meant(self.model)
        return f' A name with no known prefix goes to Groq: did you mean "{meant}"?' if meant else ""

    def check(self) -> None:
        """Raise a `ConfigError` if no request could succeed."""
        provider = self.provider
        package = "xllamacpp" if provider is LOCAL else provider.sdk and provider is not GROQ and provider.name
        if package and not importlib.util.find_spec(package):
            require(package, provider.name)
        if provider is LOCAL:
            return
        if not self.model:
            raise ConfigError(f'"{self.llm.model}" names no model. Write its name after the colon.')
        if not _is_address(self.url):
            setting = "base_url" if self.llm.base_url else provider.url_variable
            raise ConfigError(f'{setting} is no address for {self.name}. Write it like "http://localhost:8000/v1".')
        if not (self.key or self.llm.base_url or provider.at_home):
            variable = provider.key_variables[0]
            raise ConfigError(f"{self.name} needs a key. Set {variable}, or pass LLM(..., api_key=...).{self.hint}")
        if not (self.key.isascii() and self.key.isprintable()):
            raise ConfigError(f"The key for {self.name} holds a line break or a stray character. Copy it again.")

    async def request(
        self, call: ModelRequest, extra: dict[str, Any], on_text: OnText, on_wait: Callable[[float], None], retry: bool
    ) -> Reply:
        """Send one request when the rate limit allows. Whatever the service does wrong is a `Failure`."""
        if self.provider is LOCAL and not self.url:
            from microcrew.models import local

            self._aim(*await bridge.call(local.start, self.model))
        whole = self.wire.encode(call, self, on_text is not None, extra)
        sent = {key: value for key, value in whole.items() if value is not None and key not in self.account.refused}
        body = _ENCODER.encode(sent).encode(errors="replace")
        client, limiter = await transport.client_for(self), self.account.limiter
        ticket = Ticket(max(16, len(body) - 30 * (len(call.messages) + 1)), self.llm.max_tokens)  # less JSON's own
        await limiter.admit(ticket, on_wait, retry)
        headers: Mapping[str, str] = {}
        reply, seconds = None, self.llm.timeout or self.provider.timeout
        try:
            async with asyncio.timeout(seconds), transport.post(client, self, body) as response:
                headers = response[1]
                return (reply := await self._receive(response, sent, on_text))
        except TimeoutError:
            raise Failure("timeout", f"did not finish its reply within {seconds:g} s") from None
        except Failure as error:
            failure = error
        finally:
            limiter.settle(ticket, headers, reply.usage if reply else None)
        if failure.kind == "limited":
            failure.delay = limiter.refuse(ticket, failure.delay)
        raise failure

    async def _receive(self, response: transport.Response, sent: dict[str, Any], on_text: OnText) -> Reply:
        status, headers, _ = response
        stream = self.wire.Stream()

        def checked(body: Any) -> Any:
            if status != 200 or is_error(body):
                raise classify(status, headers, body, sent, self.scrub)
            return body

        def on_piece(piece: Any) -> None:
            if (text := stream.feed(checked(piece))) and on_text:
                on_text(text)

        try:
            text = await transport.read(response, on_piece)
            if text is None and not stream.ended:
                raise Failure("transient", "broke off its reply")
            reply: Reply = self.wire.decode(checked(stream.body() if text is None else _parsed(text)), self)
        except (AttributeError, LookupError, TypeError, ValueError, RecursionError, zlib.error) as error:
            raise Failure("transient", f"sent a reply that can't be read ({self.scrub(describe(error))})") from None
        return reply


def _parsed(text: str) -> Any:
    try:
        return json.loads(text, strict=False)
    except ValueError:
        if text.lstrip().startswith("{") and '"choices"' in text:  # half a reply, whose words are no error's
            raise
        return text


def _trim(key: str | None) -> str:
    return (key or "").strip()


def _is_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0 and " " not in url
    except ValueError:
        return False
