"""`LLM`: which model to use, and with what settings."""

from __future__ import annotations

import importlib.util
import json
import math
import os
import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from microcrew.models.address import read_address
from microcrew.models.providers import COMPATIBLE, DEFAULT, PROVIDERS, Provider, for_model, meant
from microcrew.records.errors import ConfigError
from microcrew.records.messages import ModelRequest, Reply


@dataclass(frozen=True, repr=False)
class FromEnvironment:
    """A key or a header's value that is read from a variable at the start of each run."""

    variable: str

    def read(self) -> str:
        value = os.environ.get(self.variable, "").strip()
        if not value:
            # What was given as the variable's name may be the key itself.
            shown = self.variable if re.fullmatch(r"[A-Z][A-Z0-9_]*", self.variable) else "that it names"
            raise ConfigError(f"A model takes a secret from the environment, and the variable {shown} is not set.")
        return value


class LLM:
    """A model, written as `provider:name`, or as a name and the `base_url` of any chat-completions server.

    `api_key` may be a function, sync or async, which is asked before each request. `timeout` is for one request, in
    seconds. `tool_protocol` is `native`, `text` (tags in the prompt, for models without tool support) or `auto`.
    `extra` is merged into the request's body last, and there a value of `None` removes a key. `headers` are sent as
    given, and kept secret. `price` is (input, output) or (input, output, cached), in dollars a million tokens.
    """

    def __init__(
        self,
        model: str,
        *,
        base_url: str | None = None,
        api_key: str | FromEnvironment | Callable[[], str | Awaitable[str]] | None = None,
        temperature: float | None = None,
        max_tokens: int | None = None,
        timeout: float | None = None,
        tool_protocol: Literal["auto", "native", "text"] = "auto",
        reasoning: Literal["none", "low", "medium", "high"] | None = None,
        extra: Mapping[str, Any] | None = None,
        headers: Mapping[str, str | FromEnvironment] | None = None,
        price: Sequence[float] | None = None,
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise ConfigError(f'{model!r} names no model. Give one such as "groq:{DEFAULT.default_model}" or "local".')
        if not isinstance(base_url, str | None):
            raise ConfigError("LLM's base_url is a string. Convert what you have to one.")
        if not (isinstance(api_key, str | FromEnvironment | None) or callable(api_key)):
            raise ConfigError("LLM's api_key is a string, or a function that returns one. Convert what you have.")
        _check_choice("tool_protocol", tool_protocol, ("auto", "native", "text"))
        _check_choice("reasoning", reasoning, ("none", "low", "medium", "high", None))
        _check_number("temperature", temperature, int | float, least=0)
        _check_number("max_tokens", max_tokens, int, least=1)
        _check_number("timeout", timeout, int | float, least=0.001)
        self.model = model.strip()
        self.base_url = base_url
        self.temperature = temperature
        self.max_tokens = max_tokens
        self.timeout = timeout
        self.tool_protocol = tool_protocol
        self.reasoning = reasoning
        self.extra = _read_extra(extra)
        self.price = _read_price(price)
        self._api_key = api_key
        self._headers = _read_headers(headers)
        if ":" in self.target()[1] and self.is_bare:
            raise ConfigError(_unknown_prefix(self.model))

    def __repr__(self) -> str:
        return f"LLM({self.model!r})"

    def target(self) -> tuple[Provider, str]:
        """The provider, and the model's name there."""
        prefix, colon, name = self.model.partition(":")
        provider = PROVIDERS.get(prefix)
        if self.base_url and (provider is None or provider.embedded or not colon):
            return COMPATIBLE, self.model
        if provider is None:
            return DEFAULT, self.model
        name = name.strip() or provider.default_model
        return for_model(provider, name), name

    @property
    def is_bare(self) -> bool:
        """Whether it goes to the default provider for want of a prefix."""
        return not self.base_url and self.model.partition(":")[0] not in PROVIDERS

    @property
    def name(self) -> str:
        """What events and errors call it."""
        provider, model = self.target()
        return model if provider is COMPATIBLE else f"{provider.name}:{model}".removesuffix(":")

    def identity(self) -> str:
        """The settings that count in a call's key, and no secret. Stored runs depend on this staying as it is."""
        provider, _ = self.target()
        url = self.base_url and read_address(provider.read_url(self.base_url.strip()), provider.path).url
        settings: list[Any] = [self.name, url, self.temperature, self.max_tokens, self.tool_protocol]
        if self.reasoning or self.extra:
            settings += [self.reasoning, self.extra]
        return json.dumps(settings, sort_keys=True)


class StandIn(LLM):
    """A model that replies within this process, as one in a test does."""

    async def reply(self, request: ModelRequest) -> Reply:
        raise NotImplementedError


LLMLike: TypeAlias = str | LLM | Sequence[str | LLM] | None


def choose(llm: LLMLike) -> list[LLM]:
    """The models that a setting means, in the order in which they are tried."""
    given = listed(default_model() if llm is None else llm)
    return [LLM(one) if isinstance(one, str) else one for one in given]


def listed(llm: Any) -> list[str | LLM]:
    given = list(llm) if isinstance(llm, list | tuple) else [llm]
    if not given or not all(isinstance(one, str | LLM) for one in given):
        raise ConfigError(f"llm= takes a model's name, an LLM, or a list of them, not {type(llm).__name__}.")
    return given


def named_model() -> str:
    return os.environ.get("MICROCREW_LLM", "").strip()


def default_model() -> str:
    if named_model():
        return named_model()
    if os.environ.get(DEFAULT.key_variables[0], "").strip():
        return f"{DEFAULT.name}:{DEFAULT.default_model}"
    if importlib.util.find_spec("xllamacpp"):
        return "local"
    raise ConfigError(
        'No model is set. Pass llm= to the agent or the crew, set MICROCREW_LLM (such as "ollama:llama3.2"), '
        'set GROQ_API_KEY, or run one on this machine with: pip install "microcrew[local]"'
    )


def _unknown_prefix(model: str) -> str:
    return (
        f'"{model}" has the unknown prefix "{model.partition(":")[0]}": did you mean "{meant(model)}"? '
        f"The prefixes are {', '.join(sorted(PROVIDERS))}. For any other service, pass LLM(name, base_url=...)."
    )


def _check_choice(name: str, value: Any, choices: tuple[str | None, ...]) -> None:
    if value not in choices:
        raise ConfigError(f"{name}={value!r} is unknown. Use one of {', '.join(map(repr, choices))}.")


def _check_number(name: str, value: Any, kinds: Any, least: float) -> None:
    if value is not None and not (isinstance(value, kinds) and least <= value < math.inf):
        raise ConfigError(f"LLM({name}={value!r}) can't be used. Give a number from {least} up, or None.")


def _read_extra(extra: Any) -> dict[str, Any]:
    if extra is None:
        return {}
    if not (isinstance(extra, Mapping) and all(isinstance(key, str) for key in extra)):
        raise ConfigError('LLM(extra=...) takes a dict of keys for the request\'s body, such as {"seed": 1}.')
    try:
        copy: dict[str, Any] = json.loads(json.dumps(dict(extra), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(f"LLM(extra=...) can't be sent as JSON: {error}. Use plain JSON values.") from None
    return copy


def _read_price(price: Any) -> tuple[float, ...] | None:
    if price is None:
        return None
    rates = price if isinstance(price, list | tuple) else ()
    if len(rates) in (2, 3) and all(type(rate) in (int, float) and 0 <= rate < math.inf for rate in rates):
        return (*rates, rates[0])[:3]
    raise ConfigError(
        f"LLM(price={price!r}) can't be used. "
        "Give (input, output) or (input, output, cached), in dollars a million tokens."
    )


def _read_headers(headers: Any) -> dict[str, str | FromEnvironment]:
    """No error here shows what was given, since any part of it may be a secret."""
    if not isinstance(headers, Mapping | None):
        raise ConfigError('LLM(headers=...) takes a dict, such as {"X-Team": "search"}.')
    for name, value in (headers or {}).items():
        if not (isinstance(name, str) and re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII)):
            raise ConfigError("A name in LLM(headers=...) is no header's name. Use letters, digits and hyphens.")
        if not (isinstance(value, FromEnvironment) or (isinstance(value, str) and fits_a_header(value.strip()))):
            raise ConfigError(f"In LLM(headers=...), the value of {name} must be one line of ASCII text.")
    return dict(headers or {})


def fits_a_header(text: str) -> bool:
    return text.isascii() and text.isprintable()
