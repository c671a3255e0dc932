"""The table of providers, and the workarounds that some of them need. A provider is one row."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal

# The ways in which a request can be changed for a service that refuses it.
#
# A refusal's words suggest a change. It is made only if it alters the request, and remembered only if it helped.
# A provider's row lists the changes that it is known to need from the start.


@dataclass(frozen=True, eq=False)
class Workaround:
    """`words` follow "Going on". `sign` is searched for in the refusal. `scope` is what the lesson holds for."""

    words: str
    sign: str
    scope: Literal["model", "schema", "reasoning", "temperature", "messages"] = "model"


def _refused(part: str) -> str:
    words = "unsupported|not support|n't support|deprecated|unknown|unrecognized|unexpected|not (permitted|allowed)"
    return rf"^(?=.*({words})).*\b({part})"


_SCHEMA = r"response.format|json.schema|structured output|(output_config|text)\.format|output_config(?!\.)"
_SCHEMA += r"|invalid (schema|format)(?! for (tool|function))"
_EFFORT = r"effort|reasoning(?![_ ](content|details))|\bthink(ing)?\b(?!\W+block)"

UNSIGNED = Workaround(
    "without the earlier reasoning, which is bound to a conversation that has changed",
    r"(invalid|corrupted)\W+(thought )?signature|invalid.encrypted.content|encrypted content.*could not be"
    r"|thinking.*cannot be modified|without its required following item",
    "messages",
)
BLANK_REASONING = Workaround(
    "with reasoning_content in every turn",
    r"^(?=.*(missing|passed back|required)).*reasoning_content",
)
NO_ECHO = Workaround(
    "without sending the model's reasoning back",
    r"reasoning_(?!effort)\w+|thinking_blocks|provider_specific_fields|" + _refused("extra_content|thought_signature"),
)
NO_INCLUDE = Workaround("without encrypted reasoning", r"encrypted.content|" + _refused(r"include\b"))
LOW_EFFORT = Workaround('with reasoning="low", the least that this model takes', _EFFORT, "reasoning")
NO_EFFORT = Workaround("without the reasoning setting", _EFFORT, "reasoning")
NO_EMPTY_REQUIRED = Workaround("without empty lists of required arguments", r"'required' present but")
EMPTY_REQUIRED = Workaround(
    "with empty lists of required arguments",
    r"^(?=.*(schema|parameters)).*(required\W+ (is|must)|missing\W+required|\.required|null is not of type \W?array)",
)
NOT_STRICT = Workaround("with a schema that is not strict", rf"{_SCHEMA}|\bstrict\b", "schema")
NO_SCHEMA = Workaround("without response_format, so the schema is in the prompt alone", _SCHEMA, "schema")
NO_STREAM_OPTIONS = Workaround("without stream_options", "stream_options|include_usage")
NO_CACHING = Workaround("without cache_control", "cache_control")
COMPLETION_TOKENS = Workaround("without max_tokens, and with max_completion_tokens", _refused("max_completion_tokens"))
NO_TEMPERATURE = Workaround("without temperature", r"\btemperature", "temperature")
NO_STOP = Workaround("without stop", _refused(r"stop\b"))
NO_SYSTEM = Workaround(
    "with the backstory in the user's message",
    r"(developer|system) instructions? (is |are )?not enabled|only user and assistant roles|" + _refused(r"system\b"),
)
SHORT_IDS = Workaround(
    "with call ids of nine letters and digits", r"call.?id\b.*(must|too long|invalid|pattern)|\]\.id\b"
)
NULL_CONTENT = Workaround(
    "with null in place of an empty text",
    r"^(?=.*\b(content|text)\b).*(empty|blank|too.short|at least 1 char)",
)
NAMED_RESULTS = Workaround("with the tool's name on each result", r"\bname\b.*(cannot be empty|required|missing)")
CALLS_AS_TEXT = Workaround(
    "with the earlier tool calls told as text",
    r"tool.choice is none|toolconfig field must be defined|without .?tools|tools.? (must|param)",
)

_WORKAROUNDS = [value for value in list(globals().values()) if isinstance(value, Workaround)]  # They keep this order.


def suggested_by(refusal: str) -> list[Workaround]:
    return [change for change in _WORKAROUNDS if re.search(change.sign, refusal)]


@dataclass(frozen=True, eq=False)
class Provider:
    """How to reach a service, and what it accepts. The defaults suit a hosted chat-completions service."""

    name: str  # the prefix in `llm="name:model"`
    url: str = ""  # the base URL
    path: str = "/chat/completions"  # of the endpoint, under that
    key_variables: tuple[str, ...] = ()  # where in the environment the key may be
    url_variables: tuple[str, ...] = ()  # and another base URL
    read_url: Callable[[str], str] = str  # turns what people give as the address into the base URL
    url_example: str = "http://localhost:8000/v1"
    default_model: str = ""
    looks: str = ""  # a pattern for the names of its models, to suggest a prefix that was left out
    seller: str = ""  # its id in genai-prices; without one, the address is looked up
    otel_name: str = ""  # its name in OpenTelemetry's conventions, if that is another

    format: str = "openai_chat"  # a module in `formats`
    other_models: dict[str, dict[str, Any]] = field(default_factory=dict)  # by a name's pattern, the fields that differ
    sdk: str = ""  # the client class that carries requests, as module.Class; without one, aiohttp does
    needs: str = ""  # a package that the extra of the provider's name brings
    key_header: str = ""  # takes the key too, beside Authorization
    self_hosted: bool = False  # runs on the user's own machine as a rule: slow, and in need of no key
    free: bool = False  # costs nothing at an address on this machine
    embedded: bool = False  # is started by `models.local`, which also guides it

    workarounds: tuple[Workaround, ...] = ()  # changes that every request needs
    temperature: float | None = None  # unless the user sets one
    max_tokens: int | None = None  # likewise
    room: int = 0  # The bytes of the longest prompt that leaves room for a reply, if that is known.
    nested_effort: bool = False  # takes reasoning={"effort": ...} in the chat format
    thinking: Literal["", "adaptive", "enabled"] = ""  # What a Claude model needs to be told before it thinks at all.
    strict_schemas: bool = False  # enforces a schema only if that is closed, and marked strict
    any_schema: bool = False  # enforces a schema whose root is not an object
    streams_schemas: bool = True
    marks_cache: bool = False  # It caches only up to a mark, and a final turn keeps its tools for that cache's sake.
    placeholder_signature: Any = None  # for a call that another model made, if it insists on one
    think_tag: str = ""  # around reasoning that it leaves in the text, beside the usual ones
    reads_pdfs: bool = False
    sees: bool = True  # False if it is known to take no pictures
    capabilities_path: str = ""  # where it lists what a model can do

    when_missing: str = ""  # advice for a model that it does not have
    when_down: str = ""


@lru_cache(maxsize=256)
def for_model(provider: Provider, model: str) -> Provider:
    """A provider's row as it holds for one of its models."""
    for pattern, fields in provider.other_models.items():
        if re.search(pattern, model):
            provider = replace(provider, **fields)
    return provider


def ollama_url(host: str) -> str:
    """An address in any form that Ollama itself takes for OLLAMA_HOST."""
    if "://" not in host:
        host, slash, path = host.partition("/")
        if host.count(":") > 1 and "[" not in host:
            host = f"[{host}]"
        port = "" if re.search(r":\d+$", host) else ":11434"
        origin = "https://ollama.com" if host == "ollama.com" else f"http://{host}{port}"
        host = origin + slash + path
    return re.sub(r"://(0\.0\.0\.0|\[::\])?(?=[:/]|$)", "://127.0.0.1", host).rstrip("/").removesuffix("/v1")


def _azure_url(endpoint: str) -> str:
    """The portal shows a resource's address alone, or with a deployment's path and an api-version."""
    if re.search(r"/v1/?(\?|$)", endpoint):
        return endpoint
    return re.sub(r"/openai(/.*)?$", "", endpoint).rstrip("/") + "/openai/v1"


def _bedrock_url(region: str) -> str:
    if re.fullmatch(r"[a-z]+(-[a-z]+)+-\d+", region):
        return f"https://bedrock-runtime.{region}.amazonaws.com/openai/v1"
    return region


_BLIND_MODELS = {"gpt-oss": {"sees": False}}

DEFAULT = Provider(  # takes a name with no prefix
    "groq",
    "https://api.groq.com",
    "/openai/v1/chat/completions",
    key_variables=("GROQ_API_KEY",),
    url_variables=("GROQ_BASE_URL",),
    default_model="openai/gpt-oss-120b",
    seller="groq",
    other_models=_BLIND_MODELS,
    sdk="groq.AsyncGroq",
    workarounds=(NO_STREAM_OPTIONS, NO_EMPTY_REQUIRED, NO_ECHO, COMPLETION_TOKENS),
    strict_schemas=True,
    streams_schemas=False,
)
_ROWS = (
    DEFAULT,
    Provider(
        "local",
        looks=r"\.gguf$",
        needs="xllamacpp",
        self_hosted=True,
        free=True,
        embedded=True,
        room=19_000,  # Of its 8,192 tokens, its guidance takes 900 and a long reply 2,000.
        workarounds=(NO_EFFORT,),
        temperature=0,
        any_schema=True,
        sees=False,
    ),
    Provider(
        "ollama",
        "http://127.0.0.1:11434",
        "/api/chat",
        key_variables=("OLLAMA_API_KEY",),
        url_variables=("OLLAMA_HOST",),
        read_url=ollama_url,
        looks=":",
        format="ollama",
        other_models={"[:-]cloud$": {"free": False}, "gpt-oss": {"workarounds": (LOW_EFFORT,)}},
        self_hosted=True,
        free=True,
        any_schema=True,
        capabilities_path="/api/show",
        when_missing="Fetch it with `ollama pull {model}`, or choose another with llm= or MICROCREW_LLM.",
        when_down="Check that `ollama serve` is running, and OLLAMA_HOST.",
    ),
    Provider(
        "cerebras",
        "https://api.cerebras.ai",
        "/v1/chat/completions",
        key_variables=("CEREBRAS_API_KEY",),
        url_variables=("CEREBRAS_BASE_URL",),
        default_model="gpt-oss-120b",
        seller="cerebras",
        other_models=_BLIND_MODELS,
        workarounds=(NO_ECHO,),
        strict_schemas=True,
    ),
    Provider(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        key_variables=("GEMINI_API_KEY", "GOOGLE_API_KEY"),
        url_variables=("GEMINI_BASE_URL",),
        default_model="gemini-3.8-flash",
        looks="^gemini",
        seller="google",
        otel_name="gcp.gemini",
        placeholder_signature={"google": {"thought_signature": "skip_thought_signature_validator"}},
    ),
    Provider(
        "openai",
        "https://api.openai.com/v1",
        "/responses",
        key_variables=("OPENAI_API_KEY",),
        url_variables=("OPENAI_BASE_URL",),
        default_model="gpt-6.2-sol",
        looks=r"^(gpt-\d|o\d)",
        seller="openai",
        format="openai_responses",
        sdk="openai.AsyncOpenAI",
        needs="openai",
        strict_schemas=True,
        reads_pdfs=True,
    ),
    Provider(
        "anthropic",
        "https://api.anthropic.com",
        "/v1/messages",
        key_variables=("ANTHROPIC_API_KEY",),
        url_variables=("ANTHROPIC_BASE_URL",),
        default_model="claude-sonnet-5-6",
        looks="^claude",
        seller="anthropic",
        format="anthropic",
        other_models={r"-4\b|-3-7": {"thinking": "enabled"}, r"-4-[6-9]\b": {"thinking": "adaptive"}},
        sdk="anthropic.AsyncAnthropic",
        needs="anthropic",
        key_header="X-Api-Key",
        workarounds=(NO_TEMPERATURE, CALLS_AS_TEXT),
        max_tokens=16_000,
        marks_cache=True,
        reads_pdfs=True,
    ),
    Provider(
        "azure",
        path="/responses",
        key_variables=("AZURE_OPENAI_API_KEY",),
        url_variables=("AZURE_OPENAI_ENDPOINT",),
        read_url=_azure_url,
        url_example="https://NAME.openai.azure.com",
        seller="azure",
        otel_name="azure.ai.openai",
        format="openai_responses",
        strict_schemas=True,
        reads_pdfs=True,
        when_missing="On Azure, the name after the colon is that of your deployment. Check it, and the endpoint.",
    ),
    Provider(
        "bedrock",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        url_variables=("AWS_REGION", "AWS_DEFAULT_REGION"),
        read_url=_bedrock_url,
        url_example="us-east-1",
        seller="aws",
        otel_name="aws.bedrock",
        other_models={r"openai\.gpt-\d": {"format": "openai_responses", "path": "/responses", "reads_pdfs": True}},
        workarounds=(COMPLETION_TOKENS,),
        think_tag="reasoning",
    ),
    Provider(
        "openrouter",
        "https://openrouter.ai/api/v1",
        key_variables=("OPENROUTER_API_KEY",),
        url_variables=("OPENROUTER_BASE_URL",),
        seller="openrouter",
        other_models={"anthropic/": {"marks_cache": True}},
        nested_effort=True,
        strict_schemas=True,
        reads_pdfs=True,
    ),
)
PROVIDERS = {provider.name: provider for provider in _ROWS}
COMPATIBLE = Provider("server")  # any chat-completions server, by `base_url`


def meant(name: str) -> str:
    """What a name with no known prefix probably stands for, if that is not one of the default provider's models."""
    prefix, rest = [*re.split("[:/]", name, maxsplit=1), ""][:2]
    if prefix.lower() in PROVIDERS and not name.startswith(("openai/gpt-oss", "groq/")):
        return f"{prefix.lower()}:{rest}".removesuffix(":")
    for provider in PROVIDERS.values():
        if provider.looks and re.search(provider.looks, name):
            return f"{provider.name}:{name}"
    return ""
