"""What each task of a project means: who does it, what it sees, and what it waits for."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, StringConstraints, ValidationError

from microcrew._crewai.project import Project, Settings, model_of
from microcrew.spec import SpecError
from microcrew.spec.shape import unknown


def _listed(value: Any) -> list[Any]:
    if value is None:
        return []
    return list(value) if isinstance(value, list | tuple) else [value]


Several = Annotated[list[Any], BeforeValidator(_listed)]
Guardrails = Annotated[list[str | Callable[..., Any]], BeforeValidator(_listed)]


class TheirAgent(BaseModel):
    role: str
    goal: str
    backstory: str
    llm: str | Settings | None = None
    tools: Several = []
    max_iter: int = Field(25, ge=1)
    max_execution_time: float | None = Field(None, ge=0)


class TheirTask(BaseModel):
    description: str
    expected_output: str
    agent: str | None = None
    context: Annotated[list[str], BeforeValidator(_listed)] = []
    async_execution: bool = False
    tools: Several = []
    markdown: bool = False
    output_pydantic: Any = None
    output_json: Any = None
    response_model: Any = None
    output_file: Annotated[str, StringConstraints(strip_whitespace=True)] | None = None
    human_input: bool = False
    guardrail: Guardrails = []
    guardrails: Guardrails = []
    guardrail_max_retries: int = Field(3, ge=0)
    max_retries: int | None = Field(None, ge=0)


@dataclass
class Task:
    name: str
    given: TheirTask
    role: str
    arguments: Settings  # those of `Agent` that YAML can hold too
    model: Settings | None
    tools: list[Any]
    sees: list[str]
    after: list[str]  # those that it sees, then those that it only waits for

    @property
    def guardrails(self) -> list[Any]:
        return self.given.guardrails or self.given.guardrail

    @property
    def is_reviewed(self) -> bool:
        return bool(self.guardrails) or self.given.human_input


class Unassigned(SpecError):
    """Some tasks have no agent. `assign` is our best guess at them."""

    def __init__(self, assign: dict[str, str], agents: list[str]) -> None:
        self.assign = assign
        self.problem = f"Some tasks name no agent. The agents are {', '.join(agents)}. Check this guess, and pass it:"
        super().__init__(f"{self.problem}\n  assign={assign!r}")


def tasks_of(project: Project, assign: Mapping[str, str], tools: Mapping[str, Any], *, own_models: bool) -> list[Task]:
    if not project.tasks:
        raise SpecError("The crew has no tasks. Give it one.")
    for name in tools:
        if name not in project.agents and name not in project.tasks:
            raise unknown("agent or task", name, [*project.agents, *project.tasks])
    agents = _agents_by_task(project, assign)
    tasks: list[Task] = []
    for name, settings in project.tasks.items():
        with _reading(f"task {name!r}"):
            given = TheirTask.model_validate(settings)
        with _reading(f"agent {agents[name]!r}"):
            agent = TheirAgent.model_validate(project.agents[agents[name]])
            model = model_of(agent.llm, agents[name], project) if own_models else None
        own_tools = _listed(tools.get(name, given.tools or tools.get(agents[name], agent.tools)))
        if agents[name] in tools and any(isinstance(tool, str) for tool in own_tools):
            own_tools = _listed(tools[agents[name]])
        sees, after = _order(name, given, tasks)
        arguments = _arguments(given, agent, project)
        tasks.append(Task(name, given, agent.role.strip(), arguments, model, own_tools, sees, after))
    project.notes = list(dict.fromkeys(project.notes))  # an agent is read once for each of its tasks
    project.changes = list(dict.fromkeys(project.changes))
    return tasks


@contextmanager
def _reading(what: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        problem = "is missing. Add it" if first["type"] == "missing" else f"is wrong. {first['msg']}"
        raise SpecError(f"In the {what}, {first['loc'][0]} {problem}.") from None


def _agents_by_task(project: Project, assign: Mapping[str, str]) -> dict[str, str]:
    agents = {name: str(task["agent"]).strip() for name, task in project.tasks.items() if "agent" in task}
    agents.update(assign)
    for task, agent in agents.items():
        if task not in project.tasks:
            raise unknown("task", task, project.tasks)
        if agent not in project.agents:
            raise unknown("agent", agent, project.agents)
    if len(agents) < len(project.tasks):
        names = list(project.agents) or ["an agent"]
        by_place = {task: names[min(place, len(names) - 1)] for place, task in enumerate(project.tasks)}
        guesses = by_place | project.likely_agents
        raise Unassigned({**assign, **{task: guesses[task] for task in guesses if task not in agents}}, names)
    return agents


def _order(name: str, task: TheirTask, earlier: list[Task]) -> tuple[list[str], list[str]]:
    """A task waits for all before it, except that async tasks in a row start together.

    With no `context` it sees all before it or, if it is async, none.
    """
    names = [other.name for other in earlier]
    sees = [] if task.async_execution else names
    if "context" in task.model_fields_set:
        sees = list(dict.fromkeys(task.context))
    if strangers := [other for other in sees if other not in names]:
        raise SpecError(
            f"The task {name!r} has {strangers[0]!r} as context, which is no task before it. "
            f"Before it come: {', '.join(names) or 'none'}."
        )
    waits = []
    for other in reversed(earlier):  # back to the last task that was not async, which waited for the rest
        if not (task.async_execution and other.given.async_execution):
            waits.append(other.name)
        if not other.given.async_execution:
            break
    return sees, list(dict.fromkeys(sees + waits))


def _arguments(task: TheirTask, agent: TheirAgent, project: Project) -> Settings:
    expected = task.expected_output.strip()
    texts = {
        "backstory": f"You are {agent.role.strip()}. {agent.backstory.strip()}\nYour goal: {agent.goal.strip()}",
        "task_description": task.description.strip(),
        "task_expected_output": f"{expected}\nWrite it in Markdown." if task.markdown else expected,
    }
    limits = {"max_rounds": agent.max_iter, "timeout": agent.max_execution_time or None}
    return {key: _our_placeholders(text, project) for key, text in texts.items()} | limits


def _our_placeholders(text: str, project: Project) -> str:
    """CrewAI fills in `{name}` wherever it stands, allows `-` in it, and knows neither dots nor other alphabets."""

    def rewrite(found: re.Match[str]) -> str:
        before, name, fields, after = found.groups()
        if fields or not name.isascii():
            we_would_fill = project.mentions(name) if fields else "-" not in name
            return f"{{{found[0]}}}" if we_would_fill else found[0]
        ours = name.replace("-", "_")
        if ours != name:
            project.notes.append(f"The input {name!r} is called {ours!r} here. Pass it to run() by that name.")
        return f"{{ {{{ours}}} }}" if before and after else f"{before}{{{ours}}}{after}"

    return re.sub(r"(\{?)\{([^\W\d][\w-]*)((?:\.\w+)*)\}(\}?)", rewrite, text)


def check_code(task: Task, project: Project) -> None:
    """A run needs the tools and types themselves, and the files hold only their names."""
    owner = f"The task {task.name!r}"
    if named := [tool for tool in task.tools if isinstance(tool, str)]:
        project.changes.append(
            f"{owner} has the tools {', '.join(named)}, which are only names. Pass tools={{{task.name!r}: [...]}}."
        )
    for tool in task.tools:
        if getattr(tool, "result_as_answer", False):
            project.changes.append(f"{owner} has a tool, {tool.name!r}, with `result_as_answer`. Make it a step.")
    for key in ("output_pydantic", "output_json", "response_model"):
        if isinstance(kind := getattr(task.given, key), str):
            project.changes.append(
                f"{owner} has `{key}: {kind}`, which is only a name. Give the crewai.Crew in place of the folder."
            )
