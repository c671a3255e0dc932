"""`LLM`, which names a model and its settings, and `Endpoint`, which is that model as one run reaches it."""

from __future__ import annotations

import base64
import functools
import importlib
import importlib.util
import inspect
import json
import math
import os
import re
import time
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias, cast
from urllib.parse import parse_qsl, unquote, urlsplit

from microcrew import _sync
from microcrew._messages import Charge, ModelRequest, NodePath, Reply, ToolSpec, Usage
from microcrew._models import providers, transport
from microcrew._models.conversation import AttachmentSupport
from microcrew._models.failures import Failure
from microcrew._models.formats import Encoded, Format
from microcrew._models.pacing import Limiter
from microcrew._models.providers import COMPATIBLE, DEFAULT, PROVIDERS, Provider, Workaround, for_model, meant
from microcrew._values import without
from microcrew.errors import ConfigError, ModelError, describe, require

SMALL = 4e9  # By default, a model with fewer parameters than this is guided.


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
    seconds. `tool_protocol` is `native`, `text` (tags in the prompt), `guided` (for a small model) or `auto`.
    `extra` is merged into the request's body last, and there a value of `None` removes a key. `headers` are sent as
    given, and kept secret. `price` is (input, output) or (input, output, cached), in dollars a million tokens.
    With `batch`, requests go through the service's batch API, at half that price.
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
        tool_protocol: Literal["auto", "native", "text", "guided"] = "auto",
        reasoning: Literal["none", "low", "medium", "high"] | None = None,
        extra: Mapping[str, Any] | None = None,
        headers: Mapping[str, str | FromEnvironment] | None = None,
        price: Sequence[float] | None = None,
        batch: bool = False,
    ) -> None:
        if not (isinstance(model, str) and model.strip()):
            raise ConfigError(f'{model!r} names no model. Give one such as "groq:{DEFAULT.default_model}" or "local".')
        if not isinstance(base_url, str | None):
            raise ConfigError("LLM's base_url is a string. Convert what you have to one.")
        if not (isinstance(api_key, str | FromEnvironment | None) or callable(api_key)):
            raise ConfigError("LLM's api_key is a string, or a function that returns one. Convert what you have.")
        _check_choice("tool_protocol", tool_protocol, ("auto", "native", "text", "guided"))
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
        self.batch = batch

    @property
    def batch(self) -> bool:
        return self._batch

    @batch.setter
    def batch(self, batch: bool) -> None:
        _check_choice("batch", batch, (False, True))
        if batch and self.target()[0].name not in ("groq", "openai", "azure", "anthropic"):
            raise ConfigError(f"{self.name} has no batch API here. Use a groq:, openai:, azure: or anthropic: model.")
        self._batch = batch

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


class InProcessLLM(LLM):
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


def _check_choice(name: str, value: Any, choices: tuple[object, ...]) -> None:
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


# A service's address, taken apart into what may be shown and stored, and what is secret.


@dataclass(frozen=True)
class Address:
    url: str = ""  # the base URL with no credentials, fit to be shown and stored
    full_url: str = ""  # where requests go
    login: str = ""  # the user and password, encoded for Basic authentication
    secrets: tuple[str, ...] = ()
    valid: bool = False
    on_this_machine: bool = False


@functools.lru_cache(maxsize=64)
def read_address(given: str, path: str) -> Address:
    """`path` is that of the endpoint. People give an address with none of it, all of it, or up to its version."""
    try:
        parts = urlsplit(given)
        valid = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return Address()
    login, _, host = parts.netloc.rpartition("@")
    version = "".join(path.partition("/v1")[:2])
    base_path = parts.path.rstrip("/").removesuffix(path).removesuffix(version)
    url = parts._replace(netloc=host, path=base_path, query="", fragment="").geturl()
    basic = base64.b64encode(unquote(login).encode()).decode()
    password = unquote(login.rpartition(":")[2])
    return Address(
        url=url,
        full_url=f"{url}{path}?{parts.query}".removesuffix("?"),
        login=basic,
        secrets=(basic, password, parts.query, *(value for _, value in parse_qsl(parts.query))),
        valid=valid and " " not in url,
        on_this_machine=parts.hostname in ("127.0.0.1", "::1", "localhost"),
    )


# The way to one model: an `LLM` resolved against the environment at the start of a run.


class Endpoint:
    """If no request along it could succeed, `problem` says why."""

    def __init__(self, llm: LLM) -> None:
        self.llm = llm
        self.provider, self.model = llm.target()
        self.name = llm.name
        # A server on the user's own machine takes one request at a time, and the others queue.
        self.timeout = llm.timeout or (1800.0 if self.provider.self_hosted else 300.0)
        self.identity = llm.identity()
        self.format = _format(self.provider.format)
        self.network = transport.network_settings()
        self.problem = ""
        given = (llm.base_url or "").strip() or first_set(self.provider.url_variables) or self.provider.url
        try:
            self.aim(self.provider.read_url(given) if given else "")
            self._check()
        except ConfigError as error:
            self.problem, self.state = str(error), ServiceState()
        self.issuer = f"{self.name} at {self.address.url}" if llm.base_url else self.name
        self.prices = Prices(llm, self.address)

        # What the run has found out about its conversations with this model.
        self.documents = AttachmentSupport(self.provider.reads_pdfs)
        self.encoded: defaultdict[NodePath, Encoded] = defaultdict(Encoded)  # of the agents that are between rounds
        self.sees = True  # Until a request with a picture has been refused.
        self.too_large: dict[NodePath, tuple[int, Failure]] = {}  # Each agent's last refused size, and the refusal.
        self.stale: set[str] = set()  # signed reasoning that the service takes no more
        self.cached_tools: dict[NodePath, tuple[ToolSpec, ...]] = {}  # those that open an agent's cached prompt

    def aim(self, url: str, key: str = "") -> None:
        """Point it at an address. The embedded model has an address and a key only once it is started."""
        self.address = read_address(url, self.provider.path)
        self.credentials = Credentials(self.llm, self.provider, self.address)
        self.credentials.key = key or self.credentials.key
        account = (self.address.full_url, self.model, self.credentials.owner)
        self.state = ServiceState() if isinstance(self.llm, InProcessLLM) else _state_of(*account)

    @property
    def tool_protocol(self) -> str:
        if self.llm.tool_protocol != "auto":
            return self.llm.tool_protocol
        if self.provider.embedded or 0 < (self.state.parameters or 0) < SMALL:
            return "guided"
        return "native" if self.state.has_tools else "text"

    @property
    def may_see(self) -> bool:
        """True unless the provider's row, or the service itself, says that the model takes no pictures."""
        return self.provider.sees and self.state.sees and self.sees

    @property
    def hint(self) -> str:
        """The end of any error's message, if the model's name seems to lack its prefix."""
        meant = providers.meant(self.model) if self.llm.is_bare else ""
        return f' A name with no prefix goes to Groq: did you mean "{meant}"?' if meant else ""

    def _check(self) -> None:
        provider = self.provider
        if provider.needs and not importlib.util.find_spec(provider.needs):
            require(provider.needs, provider.name)
        if provider.embedded or isinstance(self.llm, InProcessLLM):
            return
        if not self.model:
            raise ConfigError(f'"{self.llm.model}" names no model. Write its name after the colon.')
        if self.llm.base_url and not self.address.valid:
            raise ConfigError(f'base_url is no address for {self.name}. Write it like "http://localhost:8000/v1".')
        if not self.address.valid:
            variable = provider.url_variables[0]
            raise ConfigError(f'{self.name} needs an address. Set {variable} to one like "{provider.url_example}".')
        if self.credentials.missing:
            variable = self.credentials.variable
            raise ConfigError(f"{self.name} needs a key. Set {variable}, or pass LLM(..., api_key=...).{self.hint}")
        if self.hint and self.address.url == provider.url:  # a gateway may know such a name
            raise ConfigError(f'"{self.model}" seems to be another provider\'s model, so nothing was sent.{self.hint}')


@functools.cache
def _format(name: str) -> Format:
    return cast(Format, importlib.import_module(f"microcrew._models.formats.{name}"))


# A model's key and headers: where they come from, how they are sent, and keeping them out of all that is shown.


def first_set(variables: Iterable[str]) -> str:
    """The value of the first of these variables that has one."""
    values = (os.environ.get(variable, "").strip() for variable in variables)
    return next(filter(None, values), "")


class Credentials:
    """What the environment and an `LLM` give at the start of a run. Raises a `ConfigError` if they can't be sent."""

    def __init__(self, llm: LLM, provider: Provider, address: Address) -> None:
        self._name, self._provider, self._login = llm.name, provider, address.login
        self._ask = llm._api_key if callable(llm._api_key) else None
        self._own_headers = {name: _value(value) for name, value in llm._headers.items()}
        self.key = "" if self._ask else _value(llm._api_key)
        self.variable = ""  # where the key is looked for, if it was not given
        if provider.key_variables and not (self.key or self._ask or llm.base_url):
            self.variable = provider.key_variables[0]
            self.key = first_set(provider.key_variables)
        if not all(map(fits_a_header, (self.key, *self._own_headers.values()))):
            raise ConfigError(f"The key for {llm.name} holds a line break or a stray character. Copy it again.")
        values = self._own_headers.values()
        self._secrets = [*values, *(value.rpartition(" ")[2] for value in values), *address.secrets]
        self._recent_keys: deque[str] = deque(maxlen=1000)  # those of requests that may still be in flight

    @property
    def missing(self) -> bool:
        by_header = any(re.search("auth|key|token", name, re.IGNORECASE) for name in self._own_headers)
        return bool(self.variable) and not (self.key or by_header or self._provider.self_hosted)

    @property
    def owner(self) -> tuple[Any, ...]:
        """What tells one account from another."""
        return self.key, self._login, id(self._ask), tuple(self._own_headers.items())

    async def headers(self) -> dict[str, str]:
        """The headers of the next request."""
        key = await self._fresh_key() if self._ask else self.key
        headers = {"Content-Type": "application/json", "Accept-Encoding": "gzip"}
        if key or self._login:
            headers["Authorization"] = f"Bearer {key}" if key else f"Basic {self._login}"
        if key and self._provider.key_header:
            headers[self._provider.key_header] = key
        for name, value in self._own_headers.items():
            headers = {other: kept for other, kept in headers.items() if other.lower() != name.lower()}
            headers[name] = value
        return headers

    async def _fresh_key(self) -> str:
        assert self._ask
        failure = ""
        try:
            key = await _sync.call(self._ask)
            if inspect.isawaitable(key):
                key = await key
        except Exception as error:
            failure = self.scrub(describe(error))  # raised outside this block, so that it has no chain
        if failure:
            raise ModelError(f"The api_key function of {self._name} raised {failure}. Mend it, and resume the run.")
        if not (isinstance(key, str) and key.strip() and fits_a_header(key.strip())):
            raise ConfigError(f"The api_key function of {self._name} must return the key, as one line of text.")
        if key.strip() not in self._recent_keys:
            self._recent_keys.append(key.strip())
        return key.strip()

    def scrub(self, text: str) -> str:
        """A text without these credentials, or those of any address in it."""
        text = without((self.key, *self._recent_keys, *self._secrets), text)
        return re.sub(r"://[^/\s@]{1,500}@", "://", text)


def _value(given: Any) -> str:
    return given.read() if isinstance(given, FromEnvironment) else (given or "").strip()


# What this process has learnt about one model at one address with one key. All runs share it.


@dataclass(eq=False)
class ServiceState:
    limiter: Limiter = field(default_factory=Limiter)
    has_tools: bool = True
    sees: bool = True
    parameters: int | None = None  # The model's size, once Ollama has been asked. 0 if it did not say.
    needs: frozenset[tuple[Workaround, str]] = frozenset()  # each change that helped, and the value that it helped with
    output_limit: int | None = None  # the largest cap that the account's limit on output a minute allows
    roomy_cap: int | None = None  # a cap that worked, where the service's own was too low or ours too high
    longest: int = 0  # the bytes of the longest request that was answered
    window: int = 0  # the largest that Ollama was asked for


@functools.lru_cache(maxsize=256)  # A service that gives each user's run its own key would fill a table for ever.
def _state_of(*identity: object) -> ServiceState:
    return ServiceState()


# Putting a price on each reply.


class Prices:
    """What one model's tokens cost."""

    def __init__(self, llm: LLM, address: Address) -> None:
        provider, self._model = llm.target()
        self._name = llm.name
        self._seller = provider.seller or address.url
        free = provider.embedded or (provider.free and address.on_this_machine) or isinstance(llm, InProcessLLM)
        self._rates = llm.price or ((0, 0, 0) if free else None)
        self._is_reported = "openrouter" in self._seller and not self._rates  # Its replies say what they cost.

    def check(self) -> None:
        """Raise a `ConfigError` if the price is unknown."""
        if self._rates or self._is_reported or Charge(self._seller, self._model).cost is not None:
            return
        advice = "Give it with LLM(..., price=(input, output)), in dollars a million tokens"
        if not importlib.util.find_spec("genai_prices"):
            advice += ', or install the list of prices: pip install "microcrew[prices]"'
        raise ConfigError(f"The price of {self._name} is unknown, so a budget in dollars can't be kept. {advice}.")

    def charged(self, usage: Usage, cache_writes: int = 0) -> Usage:
        """One request's usage, with what it is charged for."""
        if self._is_reported and usage.charges:
            return usage
        if usage.input_tokens is None or usage.output_tokens is None:
            return replace(usage, charges=(Charge(),) if self._rates == (0, 0, 0) else ())
        read, written = usage.input_tokens, usage.output_tokens
        cached = min(usage.cached_tokens or 0, read)
        if self._rates:
            millionths = (read - cached) * self._rates[0] + written * self._rates[1] + cached * self._rates[2]
            charge = Charge(dollars=millionths / 1e6)
        else:
            # Listed rates change at multiples of these two sizes, and on the half hour.
            band, moment = (read - 1) // 4000 + (read - 1) // 32_768, int(time.time()) // 1800 * 1800
            charge = Charge(self._seller, self._model, band, 1, read, written, cached, cache_writes, time=moment)
        return Usage(read, written, 1, usage.cached_tokens, usage.reasoning_tokens, charges=(charge,))
