"""Making a `Crew` of a project's tasks."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from microcrew import LLM, Agent, Crew, Human, Loop, step
from microcrew.interop import finishing
from microcrew.interop.project import Project, Settings
from microcrew.interop.tasks import Task
from microcrew.models.llm import LLMLike
from microcrew.records.values import as_text

HUMAN_ROUNDS = 100  # CrewAI has no limit, and a loop needs one


def build(project: Project, tasks: list[Task], llm: LLMLike) -> Crew:
    ends: dict[str, Any] = {}  # by task, the node that has its final output
    with Crew(project.name, llm=llm, verbose=project.verbose) as crew:
        for task in tasks:
            ends[task.name] = _add(task, [ends[name] for name in task.after])
    return crew


def _add(task: Task, sources: list[Any]) -> Any:
    """Make a task's nodes after its sources, and return the last of them."""
    sees = None if task.sees == task.after else [source.name for source in sources[: len(task.sees)]]
    if task.is_reviewed and sees:  # in a loop, an agent has no dependencies of its own to choose from
        chosen = step(_first_outputs(tuple(task.sees)), name=f"{task.name} context")
        sources >> chosen
        sources, sees = [chosen], None
    node = _reviewed(task, sees) if task.is_reviewed else _agent(task, sees)
    for source in sources:
        source >> node
    if not (task.is_reviewed or task.given.output_file):
        return node
    result = step(finishing.result_of(task), name=f"{task.name} result")
    node >> result
    return result


def _first_outputs(names: tuple[str, ...]) -> Callable[..., str]:
    return lambda *outputs: "\n\n".join(f"{name}:\n{as_text(outputs[place])}" for place, name in enumerate(names))


def _agent(task: Task, sees: list[str] | None) -> Agent[Any]:
    output = finishing.output_type(task)
    return Agent(task.name, tools=task.tools, llm=_llm(task.model), output=output, sees=sees, **task.arguments)


def _reviewed(task: Task, sees: list[str] | None) -> Loop:
    """The task is done again until its guardrails and its person accept it.

    A loop and not `check=`, because a guardrail may also change the answer, or need a model.
    """
    retries = task.given.guardrail_max_retries if task.given.max_retries is None else task.given.max_retries
    rounds = HUMAN_ROUNDS if task.given.human_input else retries + 1
    with Loop(finishing.accepted, rounds, f"{task.name} review") as loop:
        agent = _agent(task, sees)
        reviewers: list[Any] = []
        if rules := [rule for rule in task.guardrails if isinstance(rule, str)]:
            judge = Agent(f"{task.name} guardrail", "", finishing.JUDGE, llm=agent.llm, output=finishing.Judgement)
            judge.receive_context("\n".join(["The rules:", *rules]))
            reviewers.append(judge)
        if task.given.human_input:
            reviewers.append(Human(f"{task.name} person", "Say what to change, or say yes or nothing to accept this."))
        for reviewer in reviewers:
            agent >> reviewer
        [agent, *reviewers] >> step(finishing.verdict_on(task), name=f"{task.name} feedback")
    return loop


def _llm(model: Settings | None) -> LLM | None:
    if model is None:
        return None
    arguments = {"api_key": os.environ.get(model.get("api_key_env", "")), **model}
    arguments.pop("api_key_env", None)
    return LLM(**arguments)
