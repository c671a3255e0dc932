"""`Project`: a CrewAI crew's settings in CrewAI's own words, and which of them we can't honour."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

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
