"""The way to one model: its address and key, and one request along it."""

from __future__ import annotations

import asyncio
import importlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from microcrew import bridge
from microcrew.models import failures, transport
from microcrew.models.failures import Failure
from microcrew.models.llm import LLM
from microcrew.models.pacing import Limiter
from microcrew.models.providers import LOCAL
from microcrew.records.calls import ModelCall
from microcrew.records.errors import ConfigError
from microcrew.records.messages import Reply

OnText = Callable[[str], None] | None


@dataclass
class Account:
    """What this process has learnt about one model at one address with one key. All runs share it."""

    limiter: Limiter = field(default_factory=Limiter)
    has_tools: bool = True
    has_schemas: bool = True


_accounts: dict[tuple[str, str, str], Account] = {}


class Route:
    """An `LLM`, resolved against the environment at the start of a run."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.provider, self.model = provider, model = llm._target()
        self.name = f"{provider.name}:{model}".removesuffix(":").removeprefix("server:")
        self.url = (llm.base_url or os.environ.get(provider.url_variable) or provider.url).strip().rstrip("/")
        keys = (llm._api_key, *map(os.environ.get, provider.key_variables))
        self.key = next((key.strip() for key in keys if key and key.strip()), "")
        # In a call's key. Stored runs depend on this staying as it is.
        self.identity = json.dumps([self.name, llm.base_url, llm.temperature, llm.max_tokens, llm.tool_protocol])
        self.account = _accounts.get(place := (self.url, self.key, model)) or _accounts.setdefault(place, Account())
        self.wire = importlib.import_module(f"microcrew.models.wires.{provider.wire}")

    @property
    def by_text(self) -> bool:
        """Whether tools go by the text protocol."""
        if self.llm.tool_protocol != "auto":
            return self.llm.tool_protocol == "text"
        return self.provider is LOCAL or not self.account.has_tools

    def check(self) -> None:
        """Raise a `ConfigError` if no request could succeed."""
        if self.provider.key_variables and not self.key:
            variable = self.provider.key_variables[0]
            raise ConfigError(f"{self.name} needs a key. Set {variable}, or pass LLM(..., api_key=...).")

    async def request(
        self, call: ModelCall, extra: dict[str, Any], on_text: OnText, on_headers: Callable[[Mapping[str, str]], None]
    ) -> Reply:
        """Send one request. Whatever goes wrong is a `Failure`."""
        if self.provider is LOCAL and not self.url:
            from microcrew.models import embedded

            self.url, self.key = await bridge.call(embedded.start, self.model)
        body = self.wire.encode(call, self, stream=on_text is not None) | extra
        stream = self.wire.Stream(on_text) if body.get("stream") else None
        seconds = self.llm.timeout or self.provider.timeout
        try:
            async with asyncio.timeout(seconds):
                status, headers, text = await transport.post(self, json.dumps(body).encode(), stream and stream.feed)
        except TimeoutError:
            raise Failure("timeout", f"gave no reply within {seconds:g} s") from None
        on_headers(headers)
        answer = stream.body() if stream and text is None else failures.body_of(status, headers, text or "")
        reply: Reply = self.wire.decode(answer, self)
        if on_text and text is not None and reply.message.content:
            on_text(reply.message.content)
        return reply
