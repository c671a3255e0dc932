"""Reading a project from its YAML files or from a `crewai.Crew`. A folder's Python is looked at, and never run."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from microcrew._crewai.project import OWN_MODEL, Project, Settings
from microcrew.spec import SpecError
from microcrew.spec.document import Document

PLACES = ("", "config/", "*/config/", "src/*/config/", "src/*/crews/*/config/")
PLAIN = {"config", "agent", "agents", "tasks", "verbose", "name"}  # arguments that add nothing to the files
NOT_RUN = "A folder's Python is not run. To keep what it does, give the crewai.Crew in place of the folder."
REVIEWS = {"human_input", "guardrail", "guardrails", "condition"}  # Without these, work would pass unchecked.
HOOKS = {"before_kickoff", "after_kickoff"}


def read_folder(source: Path, supplied: Collection[str]) -> Project:
    """`supplied` are the settings that the caller gives in place of the Python's."""
    folder = _find(source).resolve()
    home = folder.parent if folder.name == "config" else folder
    project = Project(home.name or "crew")
    for kind, entries in (("agent", project.agents), ("task", project.tasks)):
        for name, settings in _entries(folder / f"{kind}s.yaml"):
            entries[name] = project.supported(kind, name, settings, in_file=True)
    for file in sorted(home.glob("*.py")):
        with suppress(SyntaxError, ValueError, OSError):  # it only serves advice
            _look_at(file, project, supplied)
    return project


def _find(source: Path) -> Path:
    for place in PLACES:
        found = sorted(file.parent for file in source.glob(f"{place}agents.yaml"))
        if len(found) > 1:
            raise SpecError(f"{source} holds several crews. Name one: {', '.join(map(str, found))}.")
        if found:
            return found[0]
    raise SpecError(f"There is no agents.yaml in {source}. Name the folder that holds agents.yaml and tasks.yaml.")


def _entries(file: Path) -> Iterator[tuple[str, Settings]]:
    document = Document(file)
    if not (isinstance(document.data, dict) and document.data):
        raise SpecError(f"{file}:1: This needs names, each with its settings indented under it.")
    for name, settings in document.data.items():
        if not isinstance(settings, dict):
            raise SpecError(f"{file}:{document.line((name,))}: {name!r} needs its settings, indented under it.")
        yield name, {key: value for key, value in settings.items() if value is not None or key == "context"}


def _look_at(file: Path, project: Project, supplied: Collection[str]) -> None:
    """Learn which agent the Python gives each task, and name what else it sets."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    functions = [node for node in nodes if isinstance(node, ast.FunctionDef)]
    agents = {function.name: _key_in(function, project.agents) for function in functions}
    calls = [node for node in nodes if isinstance(node, ast.Call) and _makes_a_part(node)]
    unread = HOOKS & {ast.unparse(mark) for function in functions for mark in function.decorator_list}
    order = []
    for call in sorted(calls, key=lambda call: call.lineno):
        given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg}
        if task := _key_in(call, project.tasks):
            order.append(task)
            if given.get("human_input") == "True":
                project.tasks[task]["human_input"] = True
                del given["human_input"]
            method = given.get("agent", "").removeprefix("self.").removesuffix("()")
            if (agent := agents.get(method) or method) in project.agents:
                project.likely_agents[task] = agent
        unread |= {key for key, code in given.items() if code not in ("False", "Process.sequential")}
    if skipped := unread & REVIEWS:
        project.changes.append(f"{file.name} sets {', '.join(sorted(skipped))}, which would be skipped. {NOT_RUN}")
    if unread := unread - PLAIN - REVIEWS - set(supplied):
        project.notes.append(f"{file.name} also sets {', '.join(sorted(unread))}. {NOT_RUN}")
    if order and order != list(project.tasks):
        project.notes.append(f"{file.name} makes the tasks {', '.join(order)}; tasks.yaml has another list. {NOT_RUN}")
    for name, settings in project.agents.items():
        if "llm" not in supplied and any(function.name == settings.get("llm") for function in functions):
            project.changes.append(f"The agent {name!r} takes its model from {file.name}. {OWN_MODEL}")
            del settings["llm"]


def _makes_a_part(call: ast.Call) -> bool:
    return ast.unparse(call.func).removeprefix("crewai.") in ("Agent", "Task", "ConditionalTask", "Crew")


def _key_in(node: ast.AST, names: Iterable[str]) -> str:
    """The name that some code looks up, as in `tasks_config["name"]`."""
    code = ast.unparse(node)
    return next((name for name in names if f"[{name!r}]" in code), "")


# Reading a project from a `crewai.Crew`, which is left as it is.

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
