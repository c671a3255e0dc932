"""CrewAI's names and settings of models, as the arguments of our `LLM`."""

from __future__ import annotations

import os

from pydantic import AliasChoices, BaseModel, Field

from microcrew.interop.project import Project, Settings

ALIASES = {"claude": "anthropic", "google": "gemini", "ollama_chat": "ollama", "azure_openai": "azure"}
# Not Bedrock: CrewAI signs in there in another way than we do, and reaches other models.
OURS = {"openai", "groq", "cerebras", "openrouter", "anthropic", "gemini", "ollama", "azure"}
OWN_FORMAT = {"anthropic", "gemini", "ollama", "azure"}  # at a base_url, the rest speak chat completions
SAMPLING = ("top_p", "seed", "stop", "frequency_penalty", "presence_penalty", "logit_bias")
OWN_MODEL = "Give from_crewai one of our models, as llm=."


class _Model(BaseModel, extra="allow"):
    model: str = Field(min_length=1, validation_alias=AliasChoices("model", "model_name", "deployment_name"))
    provider: str = ""
    base_url: str | None = None
    api_base: str | None = None
    endpoint: str | None = None
    api_key: str | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    max_output_tokens: int | None = None
    timeout: float | None = None
    reasoning_effort: str | None = None
    default_headers: dict[str, str] | None = None
    additional_params: Settings = {}
    top_p: float | None = None
    seed: int | None = None
    stop: list[str] | str | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str | int, float] | None = None


def model_of(llm: str | Settings | None, owner: str, project: Project) -> Settings | None:
    """`None` leaves the choice to microcrew's default."""
    llm = llm or _from_environment()
    if not llm:
        return None
    given = _Model.model_validate({"model": llm.strip()} if isinstance(llm, str) else llm)
    provider, name = _split(given)
    url = given.base_url or given.api_base or given.endpoint
    if provider not in OURS and not url:
        project.changes.append(
            f"The agent {owner!r} has the model {given.model!r} from {provider}, which we can't reach as CrewAI does. "
            f"{OWN_MODEL}"
        )
        return None
    for key in given.model_extra or ():
        project.leave_out(f"The model of {owner!r}", key, otherwise=OWN_MODEL)

    extra = given.model_dump(include=set(SAMPLING), exclude_none=True)
    extra |= {key: value for key, value in given.additional_params.items() if value != []}
    headers = (given.default_headers or {}) | extra.pop("extra_headers", {})
    extra |= extra.pop("extra_body", {})
    if provider == "anthropic" and (stop := extra.pop("stop", None)):
        extra["stop_sequences"] = [stop] if isinstance(stop, str) else stop
    if provider == "openai":
        url = url or _first_set("OPENAI_BASE_URL", "OPENAI_API_BASE")
    if extra and provider == "openai":  # the format behind our `openai:` has no place for most of them
        url = url or "https://api.openai.com/v1"
    if extra and provider == "ollama":
        provider, url = "", (url or "http://127.0.0.1:11434").rstrip("/").removesuffix("/v1") + "/v1"

    by_address = url and provider not in OWN_FORMAT
    arguments = {
        "model": name if by_address else f"{provider}:{name}",
        "base_url": url,
        "api_key": given.api_key,
        "api_key_env": f"{provider.upper()}_API_KEY" if by_address and provider else None,
        "temperature": given.temperature,
        "max_tokens": given.max_tokens or given.max_completion_tokens or given.max_output_tokens,
        "timeout": given.timeout,
        "reasoning": given.reasoning_effort,
        "extra": extra or None,
        "headers": headers or None,
    }
    return {key: value for key, value in arguments.items() if value is not None}


def _from_environment() -> Settings | None:
    """What CrewAI gives an agent that names no model. Our own variable comes first."""
    name = _first_set("MODEL", "MODEL_NAME", "OPENAI_MODEL_NAME")
    if not name or _first_set("MICROCREW_LLM"):
        return None
    return {"model": name, "base_url": _first_set("BASE_URL", "API_BASE", "AZURE_API_BASE")}


def _first_set(*variables: str) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)


def _split(given: _Model) -> tuple[str, str]:
    """The provider, and the model's name there. CrewAI's native clients hold the two apart already."""
    provider, name = given.provider, given.model
    if not provider and "/" in name:
        provider, _, name = name.partition("/")
    elif not provider:
        provider = next((family for family in ("claude", "gemini") if name.startswith(family)), "openai")
    return ALIASES.get(provider.lower(), provider.lower()), name
