"""`LLM`: which model to use, and with what settings."""

from __future__ import annotations

import importlib.util
import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from microcrew.models.providers import COMPATIBLE, GROQ, PROVIDERS, Provider
from microcrew.records.errors import ConfigError

if TYPE_CHECKING:
    from microcrew.models.route import Route


class LLM:
    """A model, written as `provider:name`, or as a name and the `base_url` of any chat-completions server.

    `timeout` is for one request, in seconds; left out, it is the provider's. `tool_protocol` is `native`, `text`
    (tags in the prompt, for models without tool support) or `auto`.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        tool_protocol: Literal["auto", "native", "text"] = "auto",
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise ConfigError(f'{model!r} names no model. Give one such as "groq:{GROQ.default_model}" or "local".')
        if tool_protocol not in ("auto", "native", "text"):
            raise ConfigError(f'tool_protocol={tool_protocol!r} is unknown. Use "auto", "native" or "text".')
        for name, value, kinds, least in (
            ("temperature", temperature, int | float, 0),
            ("max_tokens", max_tokens, int, 1),
            ("timeout", timeout, int | float, 0.001),
        ):
            if value is not None and not (isinstance(value, kinds) and least <= value < math.inf):
                raise ConfigError(f"LLM({name}={value!r}) can't be used. Give a number from {least} up, or None.")
        if not (isinstance(base_url, str | None) and isinstance(api_key, str | None)):
            raise ConfigError("LLM's base_url and api_key are strings. Convert what you have to one.")
        self.model, self.base_url, self._api_key = model.strip(), base_url, api_key
        self.temperature, self.max_tokens, self.timeout = temperature, max_tokens, timeout
        self.tool_protocol = tool_protocol

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"

    def _target(self) -> tuple[Provider, str]:
        """The provider, and the model's name there."""
        prefix, colon, name = self.model.partition(":")
        if prefix in PROVIDERS and not (self.base_url and (prefix == "local" or not colon)):
            return PROVIDERS[prefix], name.strip() or PROVIDERS[prefix].default_model
        return COMPATIBLE if self.base_url else GROQ, self.model

    def _route(self) -> Route:
        """The way to this model, by the environment as it is now."""
        from microcrew.models.route import Route

        return Route(self)


LLMLike: TypeAlias = str | LLM | Sequence[str | LLM] | None


def choose(llm: LLMLike) -> list[LLM]:
    """The models that a setting means, in the order in which they are tried."""
    return [LLM(one) if isinstance(one, str) else one for one in listed(default_model() if llm is None else llm)]


def listed(llm: Any) -> list[str | LLM]:
    given = list(llm) if isinstance(llm, list | tuple) else [llm]
    if not given or not all(isinstance(one, str | LLM) for one in given):
        raise ConfigError(f"llm= takes a model's name, an LLM, or a list of them, not {type(llm).__name__}.")
    return given


def default_model() -> str:
    if named := os.environ.get("MICROCREW_LLM", "").strip():
        return named
    if os.environ.get("GROQ_API_KEY", "").strip():
        return f"groq:{GROQ.default_model}"
    if importlib.util.find_spec("xllamacpp"):
        return "local"
    raise ConfigError(
        'No model is set. Pass llm= to the agent or the crew, set MICROCREW_LLM (such as "ollama:llama3.2"), '
        'set GROQ_API_KEY, or run one on this machine with: pip install "microcrew[local]"'
    )
