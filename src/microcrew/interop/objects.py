"""Reading a project from a `crewai.Crew`, which is left as it is."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from microcrew.interop.project import Project, Settings
from microcrew.spec import SpecError

# What CrewAI fills in by itself, when an object is made or run.
# fmt: off
BOOKKEEPING = {
    "id", "config", "security_config", "i18n", "crew", "agent_executor", "tools_handler", "cache_handler",
    "tools_results", "used_tools", "tools_errors", "delegations", "prompt_context", "output", "processed_by_agents",
    "retry_count", "start_time", "end_time", "allow_crewai_trigger_context", "usage_metrics", "token_usage",
    "execution_logs", "execution_context", "checkpoint_inputs", "checkpoint_train", "checkpoint_kickoff_event_id",
    "checkpoint_original_description", "checkpoint_original_expected_output", "checkpoint_input_description",
    "is_litellm", "is_anthropic", "is_o1_model", "is_gpt4_model", "custom_openai", "completion_cost", "supports_tools",
    "is_claude_3", "is_gemini_2_0", "location", "is_openai_model", "is_azure_openai_endpoint", "api_version",
}
# fmt: on


def read_objects(crew: Any) -> Project:
    if isinstance(crew, type) or not (hasattr(crew, "agents") and isinstance(getattr(crew, "tasks", None), list)):
        raise SpecError(
            f"A {type(crew).__name__} is no crew of CrewAI's. Give a crewai.Crew, as from MyCrew().crew(), "
            "or the folder that holds agents.yaml and tasks.yaml."
        )
    settings = _chosen(crew)
    if all(map(_is_crewais_own, settings.get("after_kickoff_callbacks", ()))):
        settings.pop("after_kickoff_callbacks", None)
    project = Project(settings.get("name") or "crew", verbose=bool(settings.get("verbose")))
    project.supported("crew", project.name, settings)

    names: dict[int, str] = {}  # of the agents and the tasks, by identity
    for number, task in enumerate(crew.tasks, 1):
        settings = _chosen(task)
        name = _unused(settings.get("name") or f"task_{number}", project.tasks)
        if task.agent is not None:
            if id(task.agent) not in names:
                names[id(task.agent)] = _add_agent(project, task.agent)
            settings["agent"] = names[id(task.agent)]
            if settings.get("tools") == getattr(task.agent, "tools", None):  # CrewAI copies them to the task
                settings.pop("tools", None)
        context = getattr(task, "context", ...)
        settings.pop("context", None)
        if isinstance(context, list | None):
            settings["context"] = [names.get(id(other), other.description) for other in context or ()]
        project.tasks[name] = project.supported("task", name, settings)
        names[id(task)] = name
    for agent in crew.agents:
        if id(agent) not in names:
            _add_agent(project, agent)
    return project


def _add_agent(project: Project, agent: Any) -> str:
    settings = _chosen(agent)
    name = _unused(settings.get("role", "agent").strip(), project.agents)
    if not isinstance(llm := settings.get("llm"), str | None):
        settings["llm"] = _model(llm)
    project.verbose |= bool(settings.get("verbose"))
    project.agents[name] = project.supported("agent", name, settings)
    return name


def _model(llm: Any) -> Settings:
    kind = getattr(llm, "llm_type", "litellm")
    if kind == "base":  # a class of the user's own
        return {"model": llm.model, "provider": type(llm).__name__}
    settings = _chosen(llm)
    if getattr(settings.get("thinking_config"), "model_fields_set", None) == {"include_thoughts"}:  # Gemini's default
        del settings["thinking_config"]
    return settings | {"model": llm.model, "provider": "" if kind == "litellm" else llm.provider}


def _chosen(made: Any) -> Settings:
    """The settings that differ from their defaults, and the texts as they were before a kickoff filled them in."""
    fields = getattr(type(made), "model_fields", {})
    settings = {}
    for key, value in vars(made).items():
        default = fields[key].default if key in fields else None
        switched_off = value is False and default is not True
        if not (key in BOOKKEEPING or key.startswith("_") or switched_off or value in (default, None, [], {})):
            settings[key] = getattr(made, f"_original_{key}", None) or value
    return settings


def _is_crewais_own(callback: Any) -> bool:
    """@CrewBase gives every crew a hook that closes its MCP servers."""
    cells = getattr(callback, "__closure__", None) or ()
    return any(getattr(cell.cell_contents, "__name__", "") == "close_mcp_server" for cell in cells)


def _unused(name: str, taken: Collection[str]) -> str:
    candidates = [name, *(f"{name} {number}" for number in range(2, len(taken) + 2))]
    return next(candidate for candidate in candidates if candidate not in taken)
