"""The table of providers. A provider is a row here until it truly needs code."""

from __future__ import annotations

from dataclasses import dataclass

TIMEOUT = 300.0
SLOW_TIMEOUT = 1800.0  # a model on this machine serves one request at a time, and the rest queue


@dataclass(frozen=True)
class Provider:
    """How to reach a service, and what it accepts."""

    name: str
    url: str = ""
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    path: str = "/chat/completions"
    wire: str = "chat"  # the module in `wires` that speaks its format
    sdk: str = ""  # the package that carries its requests; with none, aiohttp does
    default_model: str = ""
    any_schema: bool = False  # enforces an output schema whose root is not an object
    timeout: float = TIMEOUT


GROQ = Provider(
    "groq",
    "https://api.groq.com",
    ("GROQ_API_KEY",),
    "GROQ_BASE_URL",
    "/openai/v1/chat/completions",
    sdk="groq",
    default_model="openai/gpt-oss-120b",
)
COMPATIBLE = Provider("server")  # any chat-completions server, by `base_url`
LOCAL = Provider("local", any_schema=True, timeout=SLOW_TIMEOUT)
PROVIDERS = {provider.name: provider for provider in (GROQ, LOCAL)}
