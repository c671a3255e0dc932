"""The node that a meta run consists of: plan, run the plan, judge, and plan again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Protocol

from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.engine.calls import RunFunction
from microcrew.engine.function import Function
from microcrew.engine.scheduler import run_node
from microcrew.engine.scope import Environment, Output, Scope, Section, Stopped, Upstream
from microcrew.graph.node import Node
from microcrew.meta import lessons, prompts
from microcrew.meta.maker import ACTIONS, Changes, Workshop, actions, present
from microcrew.meta.planning import Part, Verdict, as_spec, draft, plan_type
from microcrew.meta.source import read_source
from microcrew.meta.toolbox import Toolbox
from microcrew.records.errors import ConfigError, NodeError
from microcrew.records.events import Planned
from microcrew.records.values import as_text, clip
from microcrew.spec import CrewSpec, build_crew
from microcrew.toolkits import ask_user
from microcrew.tools.tool import Tool


class Settings(Protocol):
    """What a `MetaAgent` was given."""

    llm: Any
    toolbox: Toolbox | None
    ask: bool
    max_plans: int
    max_agents: int
    max_repairs: int


class _Planner(Agent):
    shows_form = False  # from the schema, a small model copies the list of all tools. The examples show the form
    lesson = lessons.MORE_PLANS


class _Judge(Agent):
    lesson = lessons.VERDICTS


class Conductor(Node):
    """Made for one run, unlike other nodes, so it may keep that run's state."""

    kind = "meta"
    uses_model = True

    def __init__(self, meta: Settings, granted: Mapping[str, Tool]) -> None:
        super().__init__("MetaAgent")
        self.meta, self.granted, self.llm = meta, granted, meta.llm
        self.history: list[Changes] = []  # of the written tools
        self.previous: tuple[tuple[str, None], ...] = ()  # the crew that ran last, for the picture
        self.good: tuple[CrewSpec, Crew] | None = None

    async def execute(self, scope: Scope, upstream: Upstream) -> str:
        goal = scope.environment.inputs["message"]
        await self._open_toolbox(scope)
        async with scope.slot.lent():
            return await self._pursue(scope, goal)

    async def _pursue(self, scope: Scope, goal: str) -> str:
        scope = replace(scope, environment=Environment({}))  # with no inputs, a `{name}` in anyone's text stays text
        taught = replace(scope, environment=Environment({}, lessons.PLANS))
        attempts: list[Section] = []
        for number in range(1, self.meta.max_plans + 1):
            parts = (await self._run(taught, self._planner(goal, number), attempts)).agents
            spec = as_spec(f"plan {number}", goal, parts)
            crew = self._crew(spec, parts)
            reports, whole = await self._carry_out(scope, crew, parts)
            with Crew(f"review {number}") as review:
                _Judge("Judge", prompts.JUDGE, prompts.VERDICT.format(goal=goal), output=Verdict)
            verdict: Verdict = await self._run(scope, review, reports)
            if verdict.met:
                self.good = (spec, crew) if whole else None
                return verdict.answer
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
            if part and part.tools and meta.toolbox:
                workshop = Workshop(meta.toolbox, self.granted, earlier + seen[agent], meta.max_repairs)
                agent.tools += [workshop]
                seen[agent].append(workshop.changes)
                self.history.append(workshop.changes)
        return crew

    async def _carry_out(self, scope: Scope, crew: Crew, parts: list[Part]) -> tuple[list[Section], bool]:
        """What each part did and said, and whether all finished. Only a worker that gave up is for the judge."""
        world, whole = scope.world, True
        try:
            await self._run(scope, crew, [])
        except Stopped as stop:
            if not stop.failures or world.halted or not all(isinstance(e, NodeError) for _, e in stop.failures):
                raise
            if world.questions:
                raise Stopped from None
            whole = False
        reports: list[Section] = []
        for part in parts:
            did = world.result_at((*scope.path, crew.name, part.name))
            calls = [call for call in did.tool_calls if call.name not in ("run_code", "install_package")]
            lines = [f"Task: {part.task}"]
            lines += [
                f"Called {c.name}({clip(as_text(c.arguments), 300)}): {clip(c.result or '', 300)}" for c in calls[-20:]
            ]
            if part.tools and not calls:
                lines.append("Called no tool.")
            lines += [f"Said: {clip(did.output, 8000)}" if did.status == "done" else "It did not finish."]
            reports.append((part.name, "\n".join(lines)))
        return reports, whole

    async def _run(self, scope: Scope, crew: Crew, shown: list[Section]) -> Any:
        plan = scope.plan.of(crew)
        scope.emit(Planned, replace(plan.sketch(), after=self.previous))
        self.previous = ((plan.name, None),)
        return (await run_node(scope.enter(plan), [Output(None, tuple(shown))])).value
