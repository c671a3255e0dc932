"""The table of providers. A provider is a row here until it truly needs code."""

from __future__ import annotations

import re
from dataclasses import dataclass


@dataclass(frozen=True)
class Provider:
    """How to reach a service, and what it accepts."""

    name: str
    url: str = ""
    key_variables: tuple[str, ...] = ()
    default_model: str = ""
    url_variable: str = ""
    path: str = "/chat/completions"
    wire: str = "chat"  # the module in `wires` that speaks its format
    sdk: str = ""  # the client class, in the package of the provider's name, that carries requests; else aiohttp does
    any_schema: bool = False  # enforces an output schema whose root is not an object
    at_home: bool = False  # runs on the user's own machine as a rule: slow, and in need of no key

    @property
    def timeout(self) -> float:
        return 1800.0 if self.at_home else 300.0  # at home, requests are served one at a time and the rest queue


# fmt: off
GROQ = Provider("groq", "https://api.groq.com", ("GROQ_API_KEY",), "openai/gpt-oss-120b",
                "GROQ_BASE_URL", "/openai/v1/chat/completions", sdk="AsyncGroq")
CEREBRAS = Provider("cerebras", "https://api.cerebras.ai", ("CEREBRAS_API_KEY",), "gpt-oss-120b",
                    "CEREBRAS_BASE_URL", "/v1/chat/completions")
GEMINI = Provider("gemini", "https://generativelanguage.googleapis.com/v1beta/openai",
                  ("GEMINI_API_KEY", "GOOGLE_API_KEY"), "gemini-3.8-flash", "GEMINI_BASE_URL")
OPENAI = Provider("openai", "https://api.openai.com/v1", ("OPENAI_API_KEY",), "gpt-6.2-sol",
                  "OPENAI_BASE_URL", "/responses", "responses", "AsyncOpenAI")
ANTHROPIC = Provider("anthropic", "https://api.anthropic.com", ("ANTHROPIC_API_KEY",), "claude-sonnet-5-6",
                     "ANTHROPIC_BASE_URL", "/v1/messages", "messages", "AsyncAnthropic")
OLLAMA = Provider("ollama", "http://127.0.0.1:11434", ("OLLAMA_API_KEY",), "",
                  "OLLAMA_HOST", "/api/chat", "ollama", any_schema=True, at_home=True)
# fmt: on
LOCAL = Provider("local", any_schema=True, at_home=True)
COMPATIBLE = Provider("server")  # any chat-completions server, by `base_url`
PROVIDERS = {provider.name: provider for provider in (GROQ, CEREBRAS, GEMINI, OPENAI, ANTHROPIC, OLLAMA, LOCAL)}

_LOOKS = {"local": r"\.gguf$", "ollama": ":", "openai": r"^(gpt-\d|o\d)", "anthropic": "^claude", "gemini": "^gemini"}


def meant(name: str) -> str:
    """What a name with no known prefix probably stands for, if that is not one of Groq's models."""
    prefix, _, rest = name.replace("/", ":", ":" not in name.partition("/")[0]).partition(":")
    if prefix.lower() in PROVIDERS and not name.startswith("openai/gpt-oss"):
        return f"{prefix.lower()}:{rest}".removesuffix(":")
    return next((f"{provider}:{name}" for provider, look in _LOOKS.items() if re.search(look, name)), "")


def ollama_url(host: str) -> str:
    """An address in any form that Ollama itself takes for OLLAMA_HOST."""
    if "://" not in host:
        host, slash, path = host.partition("/")
        host = f"[{host}]" if host.count(":") > 1 and "[" not in host else host
        port = "" if re.search(r":\d+$", host) else ":11434"
        host = ("https://ollama.com" if host == "ollama.com" else f"http://{host}{port}") + slash + path
    return re.sub(r"://(0\.0\.0\.0|\[::\])?(?=[:/]|$)", "://127.0.0.1", host).rstrip("/").removesuffix("/v1")
