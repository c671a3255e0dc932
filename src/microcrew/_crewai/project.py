"""`Project`: a CrewAI crew's settings in CrewAI's own words, and which of them we can't honour."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from typing import Any

from pydantic import AliasChoices, BaseModel, Field

from microcrew.spec import SpecError

Settings = dict[str, Any]

# fmt: off
SUPPORTED = {
    "crew": {"name", "agents", "tasks", "verbose"},
    "agent": {"role", "goal", "backstory", "llm", "tools", "max_iter", "max_execution_time", "verbose"},
    "task": {
        "name", "description", "expected_output", "agent", "context", "async_execution", "tools", "markdown",
        "output_pydantic", "output_json", "response_model", "output_file", "human_input",
        "guardrail", "guardrails", "guardrail_max_retries", "max_retries",
    },
}
# Settings that leave the result as it is, by what we have in their place.
HARMLESS = {
    "Use the crew's on_event.": {"callback", "callbacks", "step_callback", "task_callback", "output_log_file"},
    "Requests are paced by the service's own limits.": {"max_rpm"},
    "Failed requests are retried anyway.": {"max_retry_limit", "max_retries"},
    "Give the crew a store.": {"cache", "cache_handler", "checkpoint"},
    "Use crew.stream().": {"stream"},
    "CrewAI ignores it too when an agent works in a crew.": {"max_tokens", "guardrail", "guardrail_max_retries"},
    "Nothing here needs it.": {
        "tracing", "share_crew", "embedder", "chat_llm", "planning_llm", "function_calling_llm", "converter_cls",
        "use_system_prompt", "respect_context_window", "use_better_compaction", "context_window_size", "date_format",
        "create_directory", "code_execution_mode", "max_reasoning_attempts", "knowledge_config", "api",
        "executor_class",
    },
}
# Settings without which the result would be another.
CHANGING = {
    "Give an agent its co-workers as tools.": {"process", "manager_llm", "manager_agent", "allow_delegation"},
    "Give the agent the Memory toolkit.": {"memory"},
    "Give the agent the Documents toolkit.": {"knowledge", "knowledge_sources", "knowledge_storage"},
    "Give the agent the MCP toolkit.": {"mcps"},
    "Add a task that plans.": {"planning", "planning_config", "reasoning"},
    "Call them yourself, around run().": {"before_kickoff_callbacks", "after_kickoff_callbacks"},
    "Wire the task with When.": {"condition"},
    "Pass it to run() as an input.": {"inject_date", "input_files", "multimodal"},
    "Put the text in the backstory.": {"system_template", "prompt_template", "response_template", "skills"},
    "Give the agent a tool for it.": {"allow_code_execution", "apps", "a2a", "artifact", "artifacts"},
    "Remove it.": {"from_repository", "tool_failure_policy", "conversational"},
}
ON_BY_DEFAULT = {"use_system_prompt", "respect_context_window", "use_better_compaction", "create_directory"}
# fmt: on


@dataclass
class Project:
    name: str
    verbose: bool = True
    agents: dict[str, Settings] = field(default_factory=dict)
    tasks: dict[str, Settings] = field(default_factory=dict)  # in order; `agent` and `context` hold names
    likely_agents: dict[str, str] = field(default_factory=dict)  # by task, as the project's Python pairs them
    notes: list[str] = field(default_factory=list)  # what is left out, with the same result
    changes: list[str] = field(default_factory=list)  # what can't be left out

    def supported(self, kind: str, name: str, settings: Settings, *, in_file: bool = False) -> Settings:
        """The settings that we honour. Each of the others is named in `notes` or `changes`."""
        for key, value in settings.items():
            if key not in SUPPORTED[kind] and not (in_file and _is_default(key, value)):
                self.leave_out(f"The {kind} {name!r}", key, in_file=in_file)
        return {key: value for key, value in settings.items() if key in SUPPORTED[kind]}

    def leave_out(self, owner: str, key: str, *, in_file: bool = False, otherwise: str = "Remove it.") -> None:
        if advice := _advice(HARMLESS, key):
            self.notes.append(f"{owner} sets `{key}`, which is left out. {advice}")
        elif (advice := _advice(CHANGING, key)) or not in_file:
            self.changes.append(f"{owner} sets `{key}`, which is not supported. {advice or otherwise}")
        else:
            self.notes.append(f"{owner} sets `{key}`, which is left out: we know no such setting of CrewAI's.")

    def mentions(self, name: str) -> bool:
        """Whether some text has `{name}`, which makes it an input."""
        values = [value for settings in (*self.agents.values(), *self.tasks.values()) for value in settings.values()]
        return any(isinstance(value, str) and f"{{{name}}}" in value for value in values)

    def refuse_if_changed(self) -> None:
        if self.changes:
            raise SpecError("\n- ".join(["This crew would not do here what it does in CrewAI:", *self.changes]))


def _is_default(key: str, written: Any) -> bool:
    return str(written).lower() in (("true", "yes", "on") if key in ON_BY_DEFAULT else ("false", "no", "off", "[]"))


def _advice(table: dict[str, set[str]], key: str) -> str:
    return next((advice for advice, keys in table.items() if key in keys), "")


# CrewAI's names and settings of models, as the arguments of our `LLM`.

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
    level = given.reasoning_effort
    if level not in (None, "none", "low", "medium", "high"):  # It goes as it is, to a service that may know it.
        if by_address or provider not in ("anthropic", "ollama"):
            is_nested = not by_address and provider in ("openai", "azure", "openrouter")
            extra |= {"reasoning": {"effort": level}} if is_nested else {"reasoning_effort": level}
        level = {"minimal": "low", "xhigh": "high", "max": "high"}.get(level or "")
    arguments = {
        "model": name if by_address else f"{provider}:{name}",
        "base_url": url,
        "api_key": given.api_key,
        "api_key_env": f"{provider.upper()}_API_KEY" if by_address and provider else None,
        "temperature": given.temperature,
        "max_tokens": given.max_tokens or given.max_completion_tokens or given.max_output_tokens,
        "timeout": given.timeout,
        "reasoning": level,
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
