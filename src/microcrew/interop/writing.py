"""Writing a project's tasks as our own YAML, with a list of what YAML can't hold."""

from __future__ import annotations

import re
from typing import Any

from microcrew.interop.project import Project, Settings
from microcrew.interop.tasks import Task
from microcrew.spec import parse_spec, to_yaml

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
