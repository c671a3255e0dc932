"""Reading a project from its `agents.yaml` and `tasks.yaml`. Its Python is looked at, and never run."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from microcrew.interop.project import Project, Settings
from microcrew.spec import SpecError
from microcrew.spec.document import Document

PLACES = ("", "config/", "*/config/", "src/*/config/", "src/*/crews/*/config/")
PLAIN = {"config", "agent", "agents", "tasks", "verbose", "name"}  # arguments that add nothing to the files


def read_folder(source: Path) -> Project:
    folder = _find(source).resolve()
    home = folder.parent if folder.name == "config" else folder
    project = Project(home.name or "crew")
    for kind, entries in (("agent", project.agents), ("task", project.tasks)):
        for name, settings in _entries(folder / f"{kind}s.yaml"):
            entries[name] = project.supported(kind, name, settings, in_file=True)
    for file in sorted(home.glob("*.py")):
        with suppress(SyntaxError, ValueError, OSError):  # it only serves advice
            _look_at(file, project)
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


def _look_at(file: Path, project: Project) -> None:
    """Learn which agent the Python gives each task, and name what else it sets."""
    nodes = list(ast.walk(ast.parse(file.read_bytes())))
    methods = {node.name: _key_in(node, project.agents) for node in nodes if isinstance(node, ast.FunctionDef)}
    unread = set()
    for call in nodes:
        if not (isinstance(call, ast.Call) and ast.unparse(call.func) in ("Agent", "Task", "Crew")):
            continue
        given = {keyword.arg: ast.unparse(keyword.value) for keyword in call.keywords if keyword.arg}
        unread |= {key for key, code in given.items() if code not in ("False", "Process.sequential")}
        method = given.get("agent", "").removeprefix("self.").removesuffix("()")
        task, agent = _key_in(call, project.tasks), methods.get(method) or method
        if task and agent in project.agents:
            project.likely_agents[task] = agent
    if unread := unread - PLAIN:
        project.notes.append(
            f"{file.name} also sets {', '.join(sorted(unread))}, and a folder's Python is not run. "
            "To keep those, give the crewai.Crew in place of the folder."
        )


def _key_in(node: ast.AST, names: Iterable[str]) -> str:
    """The name that some code looks up, as in `tasks_config["name"]`."""
    code = ast.unparse(node)
    return next((name for name in names if f"[{name!r}]" in code), "")
