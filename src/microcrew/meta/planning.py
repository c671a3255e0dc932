"""A model's plan: its schema, its checks, and the crew spec that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field, create_model

from microcrew.meta import prompts
from microcrew.spec import CrewSpec, build_crew, parse_spec

Name = Annotated[str, Field(min_length=1, max_length=40)]


class Part(BaseModel):
    name: Name
    depends_on: list[str]
    role: str = Field(max_length=200)
    task: str = Field(min_length=1)
    tools: list[str]


class Verdict(BaseModel):
    answer: str
    met: bool


def plan_type(tools: Sequence[str], max_agents: int) -> Any:
    """The planner's `output=`. It is flat and bounded, and the tools are an enum, which a grammar can enforce."""
    named: Any = list[Literal[*tools]] if tools else list[str]  # type: ignore[valid-type]
    fields: Any = {
        "tools": (named, Field(max_length=len(tools))),
        "depends_on": (list[Name], Field(max_length=max_agents)),
    }
    part: Any = create_model("Part", __base__=Part, **fields)
    check = AfterValidator(lambda parts: _checked(parts, tools))
    parts = Annotated[list[part], Field(min_length=1, max_length=max_agents), check]
    return create_model("Plan", agents=(parts, ...))


def _checked(parts: list[Part], tools: Sequence[str]) -> list[Part]:
    """A `SpecError` is a `ValueError`, so a cycle, or a name that is unknown or taken, goes back to the model."""
    slips = set(tools) - {part.name for part in parts}  # a small model also lists tools as what it depends on
    for part in parts:
        part.depends_on = [name for name in dict.fromkeys(part.depends_on) if name not in slips]
    # A small model may write one part over and over, name and all. Under another name, the same words are more work.
    parts = [part for index, part in enumerate(parts) if part not in parts[:index]]
    build_crew(as_spec("plan", "", parts))
    return parts


def as_spec(name: str, goal: str, parts: Sequence[Part]) -> CrewSpec:
    """A part with tools is one agent. One with none is two: a draft, reasoned step by step, and its check.

    The tools are left to the caller, since a run and a saved file name them differently.
    """
    agents = []
    for part in parts:
        stages = [(draft(part), prompts.REASONER), (part.name, prompts.CHECKER)]
        task = goal if part.task == goal else prompts.TASK.format(goal=goal, task=part.task)
        after = part.depends_on
        for own, backstory in [(part.name, prompts.WORKER)] if part.tools else stages:
            role = backstory.format(role=part.role)
            agents.append({"name": own, "backstory": role, "task_description": task, "after": after})
            after = [*after, own]
    return parse_spec({"name": name, "agents": agents})


def draft(part: Part) -> str:
    return f"{part.name} (draft)"
