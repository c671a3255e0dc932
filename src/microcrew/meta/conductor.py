"""The node that a meta run consists of: plan, run the plan, judge, and plan again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.engine.node import Node
from microcrew.engine.plan import make_plan
from microcrew.engine.scheduler import run_node
from microcrew.engine.scope import Output, Scope, Section, Setting, Stopped, Upstream
from microcrew.engine.step import Step
from microcrew.meta import prompts
from microcrew.meta.maker import ACTIONS, Bench, Changes, actions, present
from microcrew.meta.planning import Part, Verdict, as_spec, draft, plan_type
from microcrew.meta.source import read_source
from microcrew.records.calls import StepCall
from microcrew.records.codec import as_text, clip
from microcrew.records.errors import ConfigError, NodeError
from microcrew.records.events import Planned
from microcrew.runtime.runtime import Runtime
from microcrew.spec import CrewSpec, build_crew
from microcrew.toolkits import ask_user
from microcrew.tools.tool import Tool

if TYPE_CHECKING:
    from microcrew.meta.agent import MetaAgent


class _Planner(Agent):
    def _prompt(self, inputs: Mapping[str, Any], sections: tuple[Section, ...]) -> str:
        """Without the schema, from which a small model copies the list of all tools. The examples show the form."""
        assert self._typed
        return super()._prompt(inputs, sections).removesuffix(self._typed.form).rstrip()


class Conductor(Node):
    """Made for one run, unlike other nodes, so it may keep that run's state."""

    kind = "meta"
    _uses_model = True

    def __init__(self, meta: MetaAgent, granted: Mapping[str, Tool]) -> None:
        super().__init__("MetaAgent")
        self.meta, self.granted, self.llm = meta, granted, meta.llm
        self.history: list[Changes] = []  # of the written tools
        self.previous: tuple[tuple[str, None], ...] = ()  # the crew that ran last, for the picture
        self.good: tuple[CrewSpec, Crew] | None = None

    async def _execute(self, scope: Scope, upstream: Upstream) -> str:
        goal = scope.setting.inputs["message"]
        await self._open_toolbox(scope)
        scope.slot.give()  # it only waits from here on
        scope = replace(scope, setting=Setting({}))  # with no inputs, a `{name}` in anyone's text stays text
        taught = replace(scope, setting=Setting({}, prompts.PLAN_EXAMPLES))
        attempts: list[Section] = []
        for number in range(1, self.meta.max_plans + 1):
            parts = (await self._run(taught, self._planner(goal, number), attempts)).agents
            spec = as_spec(f"plan {number}", goal, parts)
            reports, whole = await self._carry_out(scope, crew := self._crew(spec, parts), parts)
            with Crew(f"review {number}") as review:
                Agent("Judge", prompts.JUDGE, prompts.VERDICT.format(goal=goal), output=Verdict)
            verdict: Verdict = await self._run(scope, review, reports)
            if verdict.met:
                self.good = (spec, crew) if whole else None
                return verdict.answer
            attempts += [(f"plan {number}, {name}", text) for name, text in [*reports, ("Judge", verdict.answer)]]
        return prompts.NOT_MET.format(plans=f"{number} plan{'s' * (number > 1)}", answer=verdict.answer)

    async def _open_toolbox(self, scope: Scope) -> None:
        if box := self.meta.toolbox:
            texts = await scope.perform(StepCall(scope.path, (), {}), Step(box._texts, "toolbox"))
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
        for agent in cast(list[Agent], crew.topological_sort()):
            ahead = {id(changes): changes for source in agent.dependencies for changes in seen[source]}
            seen[agent] = [changes for changes in self.history if id(changes) in ahead]
            if part := by_name.get(agent.name):
                agent.tools = [self.granted[name] for name in part.tools if name in self.granted]
                agent.tools += [ask_user] * (meta.ask and ask_user.name not in part.tools)
            if part and part.tools and meta.toolbox:
                bench = Bench(meta.toolbox, self.granted, earlier + seen[agent], meta.max_repairs)
                agent.tools += [bench]
                seen[agent].append(bench.changes)
                self.history.append(bench.changes)
        return crew

    async def _carry_out(self, scope: Scope, crew: Crew, parts: list[Part]) -> tuple[list[Section], bool]:
        """What each part did and said, and whether all finished. Only a worker that gave up is for the judge."""
        world, whole = cast(Runtime, scope.world), True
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
            did = world.trace.result_at((*scope.path, crew.name, part.name))
            calls = [call for call in did.tool_calls if call.name not in ("run_code", "install_package")]
            lines = [f"Task: {part.task}"]
            lines += [
                f"Called {c.name}({clip(as_text(c.arguments), 300)}): {clip(c.result or '', 300)}" for c in calls[-20:]
            ]
            lines += ["Called no tool."] * bool(part.tools and not calls)
            lines += [f"Said: {clip(did.output, 8000)}" if did.status == "done" else "It did not finish."]
            reports.append((part.name, "\n".join(lines)))
        return reports, whole

    async def _run(self, scope: Scope, crew: Crew, shown: list[Section]) -> Any:
        plan = make_plan(crew, scope.plan.llm)
        scope.emit(Planned, replace(plan.sketch(), after=self.previous))
        self.previous = ((plan.name, None),)
        return (await run_node(scope.enter(plan), [Output(None, tuple(shown))])).value
