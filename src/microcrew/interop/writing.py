"""Writing a project's tasks as our own YAML, with a list of what YAML can't hold."""

from __future__ import annotations

from microcrew.interop.project import Project, Settings
from microcrew.interop.tasks import Task
from microcrew.spec import parse_spec, to_yaml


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
    return settings if len(settings) > 1 else settings.get("model")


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
    return chores
