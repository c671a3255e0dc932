"""The node that a meta run consists of: plan, run the plan, judge, and plan again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal, Protocol

from pydantic import AfterValidator, BaseModel, Field, create_model
from pydantic.json_schema import SkipJsonSchema

from microcrew._core.calls import Function, RunFunction
from microcrew._core.graph import Node
from microcrew._core.scheduler import GroupState, Output, Scope, Section, Stopped, Upstream, run_node
from microcrew._core.trace import NodeResult
from microcrew._values import as_text, clip
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError, NodeError
from microcrew.events import Planned
from microcrew.meta import prompts
from microcrew.meta.evidence import Evidence, calculate, read_back
from microcrew.meta.sandbox import read_source
from microcrew.meta.toolbox import Toolbox
from microcrew.meta.toolmaker import ACTIONS, Changes, Workshop, actions, present
from microcrew.spec import CrewSpec, build_crew, parse_spec
from microcrew.toolkits import ask_user
from microcrew.tools import Tool


class Settings(Protocol):
    """What a `MetaAgent` was given."""

    llm: Any
    toolbox: Toolbox | None
    ask: bool
    max_plans: int
    max_agents: int
    max_repairs: int


class _Planner(Agent):
    describes_output = False  # from the schema, a small model copies the list of all tools. The examples show the form
    few_shot_turns = prompts.MORE_PLANS


class _Judge(Agent):
    few_shot_turns = prompts.VERDICTS


class PlanningLoop(Node):
    """Made for one run, unlike other nodes, so it may keep that run's state."""

    kind = "meta"
    uses_model = True

    def __init__(self, meta: Settings, granted: Mapping[str, Tool]) -> None:
        super().__init__("MetaAgent")
        self.meta, self.granted, self.llm = meta, granted, meta.llm
        self.history: list[Changes] = []  # of the written tools
        self.previous: tuple[tuple[str, None], ...] = ()  # the crew that ran last, for the picture
        self.calculator: Tool | None = None
        self.good: tuple[CrewSpec, Crew] | None = None

    async def execute(self, scope: Scope, upstream: Upstream) -> str:
        goal = scope.group.inputs["message"]
        self.checks = scope.context.key_format >= 3  # A run that an earlier release began keeps its prompts.
        await self._open_toolbox(scope)
        if self.checks and self.meta.toolbox and calculate.name not in (*self.granted, *present(self.history)):
            self.calculator, self.granted = calculate, {**self.granted, calculate.name: calculate}
        async with scope.slot.lent():
            return await self._pursue(scope, goal)

    async def _pursue(self, scope: Scope, goal: str) -> str:
        scope = replace(scope, group=GroupState({}))  # with no inputs, a `{name}` in anyone's text stays text
        taught = replace(scope, group=GroupState({}, prompts.PLANS))
        attempts: list[Section] = []
        for number in range(1, self.meta.max_plans + 1):
            parts = (await self._run(taught, self._planner(goal, number), attempts)).agents
            spec = as_spec(f"plan {number}", goal, parts)
            crew = self._crew(spec, parts)
            whole = await self._carry_out(scope, crew)
            results = [scope.context.options.trace.result_at((*scope.path, crew.name, part.name)) for part in parts]
            reports = [(part.name, _report(part, did)) for part, did in zip(parts, results, strict=True)]
            verdict = await self._judge(scope, goal, crew, number, reports)
            if verdict.met or verdict.unchecked:
                self.good = (spec, crew) if whole else None
                unchecked = prompts.UNCHECKED.format("; ".join(verdict.unchecked))
                return f"{verdict.answer}\n\n{unchecked}" if verdict.unchecked else verdict.answer
            attempts += [(f"plan {number}, {name}", text) for name, text in [*reports, ("Judge", verdict.answer)]]
        return prompts.NOT_MET.format(plans="1 plan" if number == 1 else f"{number} plans", answer=verdict.answer)

    async def _open_toolbox(self, scope: Scope) -> None:
        if box := self.meta.toolbox:
            texts = await scope.perform(RunFunction(scope.path, (), {}, Function("toolbox", box._texts)))
            if clashes := [name for name in texts if name in (*self.granted, *ACTIONS, ask_user.name)]:
                raise ConfigError(f"Two tools are named {clashes[0]!r}. Rename or remove the one in {box.folder}.")
            self.history.append({name: read_source(text, name) for name, text in texts.items()})

    def _planner(self, goal: str, number: int) -> Crew:
        made = present(self.history)
        tools = {name: one.description for name, one in self.granted.items()} | {n: s.doc for n, s in made.items()}
        if self.meta.toolbox:
            tools |= {name: ACTIONS[name][0] for name in actions(made)}
        listed = "\n".join(f"{name}: {clip(text.partition(chr(10))[0], 150)}" for name, text in tools.items())
        task = (prompts.PLAN if number == 1 else prompts.PLAN_AGAIN).format(tools=listed or "none", goal=goal)
        with Crew(f"planning {number}") as crew:
            output = plan_type(list(tools), self.meta.max_agents)
            _Planner("Planner", prompts.PLANNER, task, output=output)
        return crew

    def _crew(self, spec: CrewSpec, parts: list[Part]) -> Crew:
        """The plan as an ordinary crew. It gets only granted tools, whatever the model wrote."""
        crew, meta = build_crew(spec), self.meta
        by_name = {part.name if part.tools else draft(part): part for part in parts}
        seen: dict[Node, list[Changes]] = {}  # by each agent: what it and those before it change in the toolbox
        earlier = list(self.history)
        for agent in crew.topological_sort():
            assert isinstance(agent, Agent)
            ahead = {id(changes): changes for source in agent.dependencies for changes in seen[source]}
            seen[agent] = [changes for changes in self.history if id(changes) in ahead]
            if part := by_name.get(agent.name):
                agent.tools = [self.granted[name] for name in part.tools if name in self.granted]
                if meta.ask and ask_user.name not in part.tools:
                    agent.tools += [ask_user]
            is_first = part and not (part.tools and part.depends_on)  # A later one would redo the sum that it is given.
            if is_first and self.calculator and self.calculator not in agent.tools:
                agent.tools += [self.calculator]
            if part and part.tools and meta.toolbox:
                workshop = Workshop(meta.toolbox, self.granted, earlier + seen[agent], meta.max_repairs)
                agent.tools += [workshop]
                seen[agent].append(workshop.changes)
                self.history.append(workshop.changes)
        return crew

    async def _carry_out(self, scope: Scope, crew: Crew) -> bool:
        """Whether all parts finished. Only a worker that gave up is for the Judge, and any other failure stops it."""
        try:
            await self._run(scope, crew, [])
        except Stopped as stop:
            context = scope.context
            if not stop.failures or context.halted or not all(isinstance(e, NodeError) for _, e in stop.failures):
                raise
            if context.questions:
                raise Stopped from None
            return False
        return True

    async def _judge(self, scope: Scope, goal: str, crew: Crew, number: int, reports: list[Section]) -> Verdict:
        trace = scope.context.options.trace
        results = [trace.result_at((*scope.path, crew.name, agent.name)) for agent in crew.topological_sort()]
        calls, last_said = [call for result in results for call in result.tool_calls], str(results[-1].output or "")
        untried = {name for name, one in present(self.history[1:]).items() if "assert" not in one.text}
        no_source = {"write_file", "run_code", "install_package", *ACTIONS, *untried}
        sources = [call for call in calls if not (call.failed or call.name in no_source)]
        evidence = Evidence(goal, [one.result or "" for one in sources if one.arguments != {"expression": one.result}])
        if self.checks:
            reading = Function("read_back", lambda plan: read_back(goal, calls, self.granted.values()))
            evidence.files = await scope.perform(RunFunction(scope.path, (number,), {}, reading))
        for name, text in evidence.files.items():
            reports.append((name, "This file is not there." if text is None else f"This file now holds: {text}"))

        def checked(verdict: Verdict) -> Verdict:
            unchecked = evidence.unchecked(verdict.answer) if verdict.met and self.checks else []
            answer = evidence.with_figures(verdict.answer, last_said) if verdict.met and self.checks else verdict.answer
            return Verdict(answer=answer, met=verdict.met and not unchecked, unchecked=unchecked)

        with Crew(f"review {number}") as review:
            output = Annotated[Verdict, AfterValidator(checked)]
            _Judge("Judge", prompts.JUDGE, prompts.VERDICT.format(goal=goal), output=output)
        verdict: Verdict = await self._run(scope, review, reports)
        return verdict

    async def _run(self, scope: Scope, crew: Crew, shown: list[Section]) -> Any:
        plan = scope.plan.of(crew)
        scope.emit(Planned, replace(plan.outline(), after=self.previous))
        self.previous = ((plan.name, None),)
        return (await run_node(scope.enter(plan), [Output(None, tuple(shown))])).value


def _report(part: Part, did: NodeResult) -> str:
    calls = [call for call in did.tool_calls if call.name not in ("run_code", "install_package")]
    lines = [f"Task: {part.task}"]
    for call in calls[-20:]:
        lines.append(f"Called {call.name}({clip(as_text(call.arguments), 300)}): {clip(call.result or '', 300)}")
    if part.tools and not calls:
        lines.append("Called no tool.")
    lines.append(f"Said: {clip(did.output, 8000)}" if did.status == "done" else "It did not finish.")
    return "\n".join(lines)


# A model's plan: its schema, its checks, and the crew spec that it stands for.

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
    # If the Judge said yes, what no tool bears out. The goal is then not `met`.
    unchecked: SkipJsonSchema[list[str]] = Field([], repr=False)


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
