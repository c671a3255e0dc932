"""Making a `Crew` of a spec."""

from __future__ import annotations

import contextvars
import graphlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from microcrew._core.graph import Node, When, connect
from microcrew._messages import Budget
from microcrew._models.llm import LLM
from microcrew._schemas import OutputType
from microcrew._values import as_text
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import MicrocrewError
from microcrew.nodes import Human, Loop, Map, Step
from microcrew.spec.names import CODE, Names
from microcrew.spec.shape import (
    AgentSpec,
    AnyNode,
    CrewSpec,
    HumanSpec,
    LoopSpec,
    MapSpec,
    Place,
    SpecError,
    StepSpec,
    unknown,
)


def build_crew(spec: CrewSpec, tools: Mapping[str, Any] | None = None, *, folder: Path | None = None) -> Crew:
    """The crew that a spec describes, or a `SpecError`. `tools` gives what the names in an agent's `tools` mean.

    Only with a `folder`, to which paths and modules are relative, may the spec name code, toolkits, models or
    addresses. Leave it out for a spec that a model wrote.
    """
    return contextvars.Context().run(_Builder(Names(tools or {}, folder)).crew, spec)  # so that it joins no crew


@contextmanager
def _at(*place: str | int) -> Iterator[None]:
    """Whatever goes wrong inside happened at this place."""
    try:
        yield
    except (MicrocrewError, OSError) as error:
        raise SpecError(str(error), *place, *getattr(error, "place", ())) from error.__cause__


class _Builder:
    def __init__(self, names: Names) -> None:
        self.names, self.taken = names, set[str]()

    def crew(self, spec: CrewSpec) -> Crew:
        budget = Budget(**spec.budget.model_dump()) if spec.budget else None
        with Crew(spec.name, llm=self.llm(spec), max_concurrency=spec.max_concurrency, budget=budget) as crew:
            self.members(spec.agents, "agents")
        return crew

    def llm(self, spec: CrewSpec | AgentSpec) -> LLM | list[LLM] | None:
        with _at("llm"):
            models = [self.names.llm(one) for one in spec.llm]
        return models[0] if len(models) == 1 else models or None

    def members(self, specs: Sequence[AnyNode], key: str) -> None:
        """Make and wire the nodes of the group that is open."""
        places = {spec.name: (key, index) for index, spec in enumerate(specs)}
        for index, spec in enumerate(specs):
            if spec.name in self.taken:
                raise SpecError(f"Two nodes are named {spec.name!r}. Give each its own name.", key, index, "name")
            self.taken.add(spec.name)
        by_name = {spec.name: spec for spec in specs}
        sources = _edges(by_name, places)
        if not sources:
            raise SpecError("Nothing here is enabled. Enable an agent, and those that it comes after.", key)
        nodes = {}
        for name in sources:
            with _at(*places[name]):
                nodes[name] = self.node(by_name[name], _closed_choices(name, by_name, sources))
        for name, own in sources.items():
            for source, conditional in own.items():
                with _at(*places[name], "when"):
                    whens = [When(self.test(v, nodes[source]), v) for v in by_name[name].when if conditional]
                for when in whens or [None]:  # type: ignore[list-item]
                    connect(nodes[source], nodes[name], when)

    def node(self, spec: AnyNode, closed: set[str]) -> Node:
        if isinstance(spec, AgentSpec):
            return self.agent(spec, closed)
        if isinstance(spec, LoopSpec):
            with Loop(None, spec.max_rounds, spec.name) as loop:
                self.members(spec.loop, "loop")
            with _at("until"):
                loop.until = self.test(spec.until, _final(loop)) if spec.until else None
            return loop
        if isinstance(spec, MapSpec):
            with _at("over"):
                over = self.names.code(spec.over) if spec.over and ":" in spec.over else spec.over
            with Map(over, spec.name, tolerate=spec.tolerate, key=spec.key or None) as each:
                self.members(spec.map, "map")
            return each
        if isinstance(spec, StepSpec):
            with _at("step"):
                return Step(self.names.code(spec.step), spec.name)
        if isinstance(spec, HumanSpec):
            return Human(spec.name, spec.human, output=self.output(spec, closed))
        from microcrew.remote import Remote

        settings = spec.model_dump(include={"name", "description", "token_env", "protocol"}, exclude_none=True)
        with _at("remote"):
            remote: Node = self.names.make(Remote, {"url": spec.remote, **settings}, "remote")
        return remote

    def agent(self, spec: AgentSpec, closed: set[str]) -> Agent:
        texts = (spec.name, spec.backstory, spec.task_description, spec.task_expected_output)
        settings = spec.model_dump(include={"max_rounds", "timeout", "sees", "context_tokens"}, exclude_none=True)
        agent = Agent(*texts, llm=self.llm(spec), **settings)
        agent.examples = [(example.input, example.output) for example in spec.examples] or None
        with _at("check"):
            agent.check = self.names.code(spec.check) if spec.check else None
        for index, entry in enumerate(spec.tools):
            with _at("tools", index):
                agent.tools += contextvars.Context().run(self.names.tools, entry)  # a Remote is no node of the crew
        agent.output = self.output(spec, closed)
        if isinstance(spec.choices, dict):
            lines = [f"{choice}: {use.strip()}" for choice, use in spec.choices.items() if use and choice not in closed]
            agent.backstory = "\n".join([agent.backstory.rstrip(), *lines]).lstrip()  # where a server caches it
        return agent

    def output(self, spec: AgentSpec | HumanSpec, closed: set[str]) -> Any:
        if spec.output and spec.choices:
            raise SpecError("A router's output is one of its choices. Remove `output` or `choices`.", "output")
        if not spec.choices:
            with _at("output"):
                return self.names.output(spec.output) if spec.output else None
        choices = [choice for choice in spec.choices if choice not in closed]
        if not choices:
            raise SpecError(f"All that {spec.name!r} can choose is disabled. Enable one of them.", "choices")
        return Literal[*choices]

    def test(self, value: str, source: Node | None) -> Callable[[Any], Any]:
        """Whether an output is the value that `when` or `until` names, which is read as the source's type."""
        kind = source.output if isinstance(source, Agent | Human) else None
        typed = None if kind in (None, str) else OutputType(kind)
        words = typed.words if typed else []
        if CODE.fullmatch(value) and value not in words:
            if not callable(predicate := self.names.code(value)):
                raise SpecError(f"{value} is no function.")
            return predicate  # type: ignore[no-any-return]
        if words and value not in words:
            raise unknown("choice", value, words)
        try:
            wanted = TypeAdapter(typed.kind).validate_python(value) if typed else value
        except ValidationError:
            raise SpecError(
                f"{source!r} never gives {value!r}. Give a value of its type, or module:function."
            ) from None

        def matches(output: Any) -> bool:
            return bool(output == wanted if typed else _bare(as_text(output)) == _bare(value))

        matches.__name__ = value  # its label in a picture
        vars(matches)["label"] = value  # and in a crew's definition
        return matches


def _bare(text: str) -> str:
    return text.strip(" .!*`'\"\n").casefold()


def _final(node: Node) -> Node | None:
    """The one node whose output is this one's, if there is one."""
    ends = [member for member in node.agents if not member.dependents] if isinstance(node, Loop) else []
    return _final(ends[0]) if len(ends) == 1 else None if ends else node


def _edges(specs: dict[str, AnyNode], places: Mapping[str, Place]) -> dict[str, dict[str, bool]]:
    """For each node that can run, its sources, and whether its `when` applies to each.

    A disabled node is bypassed. One that is a branch ends that branch, and takes along what could only follow it.
    """
    for name, spec in specs.items():
        if spec.when and not spec.after:
            raise SpecError(f"{name!r} has `when` but no `after`. Say whose output it tests.", *places[name], "when")
        for index, source in enumerate(spec.after):
            if source not in specs:
                raise unknown("node", source, specs, *places[name], "after", index)
    try:
        order = list(graphlib.TopologicalSorter({name: spec.after for name, spec in specs.items()}).static_order())
    except graphlib.CycleError as error:
        cycle = error.args[1]
        message = f"There is a cycle: {' >> '.join(cycle)}. Remove one `after`; to repeat work, use a loop."
        raise SpecError(message, *places[cycle[0]], "after") from None

    edges: dict[str, dict[str, bool]] = {}
    stands_for: dict[str, list[str]] = {}  # a live node for itself, a bypassed one for its sources
    for name in order:
        spec, tested = specs[name], _tested(specs[name], specs)
        reached = [source for source in spec.after if source in stands_for]
        if (spec.after and not reached) or (spec.when and not (spec.enabled and any(s in edges for s in tested))):
            continue
        sources = {live: live in tested for source in reached for live in stands_for[source]}
        stands_for[name] = [name] if spec.enabled else list(sources)
        if spec.enabled:
            edges[name] = sources
    return {name: edges[name] for name in specs if name in edges}


def _tested(spec: AnyNode, specs: Mapping[str, AnyNode]) -> list[str]:
    """The sources whose output a node's `when` tests: the routers among them, or else all."""
    routers = [source for source in spec.after if getattr(specs[source], "choices", None)]
    return (routers or spec.after) if spec.when else []


def _closed_choices(name: str, specs: Mapping[str, AnyNode], live: Mapping[str, Any]) -> set[str]:
    """The choices of a router that select only nodes that can't run."""
    branches = [spec for spec in specs.values() if name in spec.after] if getattr(specs[name], "choices", None) else []
    selected = {value for spec in branches if spec.name in live for value in spec.when}
    return {value for spec in branches for value in spec.when} - selected
