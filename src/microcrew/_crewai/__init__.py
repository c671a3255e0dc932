"""CrewAI projects: run as they are, or written out as our own YAML. CrewAI is never imported.

`reading` gives a `Project`, `tasks` works out what each task means, and `building` makes the crew.
"""

from __future__ import annotations

import contextvars
import os
import re
import warnings
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from microcrew._crewai.building import build
from microcrew._crewai.project import Project, Settings
from microcrew._crewai.reading import read_folder, read_objects
from microcrew._crewai.tasks import Task, Unassigned, check_code, tasks_of
from microcrew._models.llm import LLMLike
from microcrew.crew import Crew
from microcrew.spec import parse_spec, to_yaml

__all__ = ["Unassigned", "crewai_as_yaml", "from_crewai"]


def from_crewai(
    source: Any,
    *,
    assign: Mapping[str, str] | None = None,
    tools: Mapping[str, Any] | None = None,
    llm: LLMLike = None,
) -> Crew:
    """What `Crew.from_crewai` does."""
    project = _read(source, [name for name, value in {"tools": tools, "llm": llm}.items() if value is not None])
    project.refuse_if_changed()  # first, since nobody should pair the tasks of a crew that can't run
    tasks = tasks_of(project, assign or {}, tools or {}, own_models=llm is None)
    for task in tasks:
        check_code(task, project)
    project.refuse_if_changed()
    for note in project.notes:
        warnings.warn(note, stacklevel=3)
    return contextvars.Context().run(build, project, tasks, llm)  # so that it joins no crew


def crewai_as_yaml(source: Any, assign: Mapping[str, str] | None = None) -> tuple[str, list[str]]:
    """The text of a crew's YAML file, and what is left to do by hand."""
    project = _read(source)
    return write(project, tasks_of(project, assign or {}, {}, own_models=True))


def _read(source: Any, supplied: Collection[str] = ()) -> Project:
    return read_folder(Path(source), supplied) if isinstance(source, str | os.PathLike) else read_objects(source)


# Writing a project's tasks as our own YAML, with a list of what YAML can't hold.

_SECRET = re.compile(r"(?i)(key|key_id|secret|token|passw\w*|credentials?|auth\w*|headers|cookie|signature)$")
_IN_AN_ADDRESS = re.compile(r"^(\w+://)(?:.*@)?([^?#]*).*")


def write(project: Project, tasks: list[Task]) -> tuple[str, list[str]]:
    agents, left = [], list(project.changes)
    for task in tasks:
        sees = None if task.sees == task.after else task.sees
        agents.append({"name": task.name, "after": task.after, "sees": sees, **task.arguments, "llm": _llm(task)})
        left += [f"{task.name}: {chore}" for chore in _chores(task)]
    left += project.notes
    comments = "".join(f"# To do: {' '.join(chore.split())}\n" for chore in left)
    return comments + to_yaml(parse_spec({"name": project.name, "agents": agents})), left


def _llm(task: Task) -> Settings | str | None:
    settings = {key: value for key, value in (task.model or {}).items() if key not in ("api_key", "headers")}
    settings = dict(_without_secrets(settings, []))
    return settings if len(settings) > 1 else settings.get("model")


def _without_secrets(value: Any, left_out: list[str]) -> Any:
    """A model's settings, less those whose names say that they are secret, and any login or query in an address."""
    if isinstance(value, dict):
        secret = [name for name in value if _SECRET.search(str(name))]
        left_out += secret
        kept = {name: _without_secrets(item, left_out) for name, item in value.items() if name not in secret}
        return {name: item for name, item in kept.items() if item != {}}
    if isinstance(value, list):
        return [_without_secrets(item, left_out) for item in value]
    if isinstance(value, str) and (bare := _IN_AN_ADDRESS.sub(r"\1\2", value)) != value:
        left_out.append(f"the login or query of {bare}")
        return bare
    return value


def _chores(task: Task) -> list[str]:
    given, model = task.given, task.model or {}
    chores = []
    if task.tools:
        names = ", ".join(str(getattr(tool, "name", tool)) for tool in task.tools)
        chores.append(f"list its tools ({names}) under `tools`, each as module:name.")
    if kind := given.output_pydantic or given.output_json or given.response_model:
        chores.append(f"add `output: module:{getattr(kind, '__name__', kind)}`.")
    if task.guardrails:
        chores.append("write its guardrail as a function that returns True or a reason, and add `check: module:name`.")
    if given.human_input:
        chores.append("for its `human_input`, put it in a loop with a person.")
    if given.output_file:
        chores.append(f"add a step after it that writes its `output_file`, {given.output_file}.")
    if "api_key" in model:
        chores.append(f"its model's key is not written. Set {model.get('api_key_env', 'it in the environment')}.")
    if "headers" in model:
        chores.append(f"its model's headers ({', '.join(model['headers'])}) are not written, as they may be secret.")
    secrets: list[str] = []
    _without_secrets({key: value for key, value in model.items() if key not in ("api_key", "headers")}, secrets)
    if secrets:
        chores.append(f"these settings of its model are not written, as they may be secret: {', '.join(secrets)}.")
    return chores
