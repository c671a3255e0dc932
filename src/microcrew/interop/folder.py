"""Reading a project from its `agents.yaml` and `tasks.yaml`. Its Python is looked at, and never run."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from microcrew.interop.models import OWN_MODEL
from microcrew.interop.project import Project, Settings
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
