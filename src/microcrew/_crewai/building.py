"""Making a `Crew` of a project's tasks."""

from __future__ import annotations

import json
import os
import re
import sys
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, TypeAdapter

from microcrew import LLM, Agent, Crew, Human, Loop, step
from microcrew._crewai.project import Project, Settings
from microcrew._crewai.tasks import Task
from microcrew._messages import approves
from microcrew._models.llm import LLMLike
from microcrew._values import as_text
from microcrew.errors import NodeError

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
    result = step(result_of(task), name=f"{task.name} result")
    node >> result
    return result


def _first_outputs(names: tuple[str, ...]) -> Callable[..., str]:
    return lambda *outputs: "\n\n".join(f"{name}:\n{as_text(outputs[place])}" for place, name in enumerate(names))


def _agent(task: Task, sees: list[str] | None) -> Agent[Any]:
    output = output_type(task)
    return Agent(task.name, tools=task.tools, llm=_llm(task.model), output=output, sees=sees, **task.arguments)


def _reviewed(task: Task, sees: list[str] | None) -> Loop:
    """The task is done again until its guardrails and its person accept it.

    A loop and not `check=`, because a guardrail may also change the answer, or need a model.
    """
    retries = task.given.guardrail_max_retries if task.given.max_retries is None else task.given.max_retries
    rounds = HUMAN_ROUNDS if task.given.human_input else retries + 1
    with Loop(accepted, rounds, f"{task.name} review") as loop:
        agent = _agent(task, sees)
        reviewers: list[Any] = []
        if rules := [rule for rule in task.guardrails if isinstance(rule, str)]:
            judge = Agent(f"{task.name} guardrail", "", JUDGE, llm=agent.llm, output=Judgement)
            judge.receive_context("\n".join(["The rules:", *rules]))
            reviewers.append(judge)
        if task.given.human_input:
            reviewers.append(Human(f"{task.name} person", "Say what to change, or say yes or nothing to accept this."))
        for reviewer in reviewers:
            agent >> reviewer
        [agent, *reviewers] >> step(verdict_on(task), name=f"{task.name} feedback")
    return loop


def _llm(model: Settings | None) -> LLM | None:
    if model is None:
        return None
    arguments = {"api_key": os.environ.get(model.get("api_key_env", "")), **model}
    arguments.pop("api_key_env", None)
    return LLM(**arguments)


# What follows a task's answer: its guardrails, a person's feedback, and its `output_file`.

JUDGE = "Does the last answer above keep to the rules? If it does not, say what is wrong as feedback."
AGAIN = "The answer was not accepted. Do the task again, and mind this:"

Verdict = dict[str, str] | str  # the text that was accepted, or else what the agent is told


class Judgement(BaseModel):
    valid: bool
    feedback: str


def output_type(task: Task) -> Any:
    if task.given.output_json:
        return Annotated[task.given.output_json, AfterValidator(lambda made: made.model_dump(mode="json"))]
    return task.given.output_pydantic or task.given.response_model


def accepted(verdict: Verdict) -> bool:
    return isinstance(verdict, dict)


def verdict_on(task: Task) -> Callable[..., Verdict]:
    """The function of the step that ends a round of review."""
    guard: Callable[[str], Verdict] = lambda text: {"accepted": text}  # noqa: E731
    for guardrail in reversed(task.guardrails):
        if callable(guardrail):
            guard = _guarded(task, guardrail, guard)

    def verdict(answer: Any, *reviews: Judgement | str) -> Verdict:
        for review in reviews:
            if isinstance(review, Judgement) and not review.valid:
                return f"{AGAIN} {review.feedback}"
            if isinstance(review, str) and review.strip() and not approves(review):
                return f"{AGAIN} {review}"
        return guard(as_text(answer))

    return verdict


def _guarded(task: Task, guardrail: Callable[[Any], Any], then: Callable[[str], Verdict]) -> Callable[[str], Verdict]:
    """A chain of closures and not a list, so that each guardrail's code counts in the step's key."""

    def guard(text: str) -> Verdict:
        passed, result = guardrail(_task_output(task, text))
        if not passed:
            return f"{AGAIN} {result}"
        if hasattr(result, "raw") and hasattr(result, "json_dict"):
            return then(result.raw)
        return then(as_text(result) if isinstance(result, str | dict | BaseModel) else text)

    return guard


def _task_output(task: Task, text: str) -> Any:
    """What a guardrail is given: CrewAI's own class, which whoever wrote the guardrail has imported."""
    value = _read(task, text)
    formats: dict[type, str] = {str: "raw", dict: "json"}
    return getattr(sys.modules.get("crewai"), "TaskOutput", SimpleNamespace)(
        name=task.name,
        description=task.given.description,
        expected_output=task.given.expected_output,
        agent=task.role,
        raw=text,
        pydantic=value if isinstance(value, BaseModel) else None,
        json_dict=value if isinstance(value, dict) else None,
        output_format=formats.get(type(value), "pydantic"),
    )


def _read(task: Task, text: str) -> Any:
    kind = output_type(task)
    return TypeAdapter(kind).validate_json(text) if kind else text


def result_of(task: Task) -> Callable[..., Any]:
    """The function of the step that hands on a task's final output, and writes it to its file."""
    template = task.given.output_file

    def result(output: Any, /, **inputs: Any) -> Any:
        if task.is_reviewed:
            if not accepted(output):
                reason = output.removeprefix(AGAIN).strip()
                raise NodeError(f"no answer was accepted: {reason} Raise guardrail_max_retries, or ease the guardrail.")
            output = _read(task, output["accepted"])
        if template:
            file = _path(template, inputs)
            file.parent.mkdir(parents=True, exist_ok=True)
            text = json.dumps(output, ensure_ascii=False, indent=2) if isinstance(output, dict) else as_text(output)
            file.write_text(text, encoding="utf-8")
        return output

    if not task.given.output_json:
        result.__annotations__["return"] = output_type(task) or str  # by which a store reads it back
    return result


def _path(template: str, inputs: dict[str, Any]) -> Path:
    def fill(found: re.Match[str]) -> str:
        if found[1] not in inputs:
            raise NodeError(f"output_file mentions {found[0]}, which is not an input. Pass it to run().")
        return str(inputs[found[1]])

    # CrewAI takes a fixed path as relative, whatever it starts with.
    path = Path(re.sub(r"\{(\w+)\}", fill, template) if "{" in template else template.lstrip("/"))
    if ".." in path.parts or (path.anchor and not Path(template).anchor):
        raise NodeError(f"output_file would be {str(path)!r}, which leaves its folder. Use a plain name.")
    return path
