"""Running a crew once for each row of a table: a `Map` whose one member is the crew, with the row as its inputs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from microcrew import events
from microcrew._core.context import RunStart
from microcrew._core.graph import Group, Node, Plan, check_inputs, open_groups
from microcrew._core.journal import Journal, Key
from microcrew._core.scheduler import GroupState, Scope, Upstream, run_members
from microcrew._core.trace import Trace
from microcrew._messages import ZERO_USAGE, NodePath, ToolResult, label
from microcrew._run import Run
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError, GraphError, NodeError, describe
from microcrew.nodes import Map
from microcrew.result import Result

Row = Mapping[str, Any]
CREW = "crew"  # the crew's name inside the map. It is part of every call's key.


class CrewOnRow(Group):
    """Runs a crew's members as a run of their own would: they see the row as the inputs, and nothing of the map."""

    kind = "crew"

    def __init__(self, crew: Plan, rows: Sequence[Row], shared: Row, salts: Sequence[str]) -> None:
        self.crew, self.rows, self.shared, self.salts = crew, rows, shared, salts
        self.nodes = [plan.node for plan in crew.with_tools()]
        self.names_item = any(name.startswith("item.") for node in self.nodes for name in node.placeholders())
        super().__init__(CREW)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        inputs = self._inputs(scope.group.inputs["item"])
        check_inputs(self.crew, inputs)
        assert scope.group.row
        salt = self.salts[int(scope.path[-2])] if self.salts else ""
        tool_calls: list[tuple[str, Key, ToolResult]] = []
        scope.group = GroupState(inputs, row=replace(scope.group.row, salt=salt, tool_calls=tool_calls))
        output = (await run_members(scope, ())).final

        # An answer that was written without a tool's result is no answer. The call is made again at the next run.
        latest = {name: result for name, _, result in tool_calls}
        broken = [(name, key) for name, key, result in tool_calls if result.raised and latest[name].failed]
        for _, key in broken:
            scope.context.journal.forget(key)
        if broken:
            name = broken[0][0]
            raise NodeError(f"its tool {name} failed. {latest[name].text.removeprefix('Error: ')}")
        return output

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        if not self.crew.members:
            raise GraphError(f"The crew {self.crew.name!r} is empty. Make its agents inside its `with` block.")
        texts = [text for node in self.nodes for text in node.definition().values() if isinstance(text, str)]
        for column in map(str, self.rows[0]):
            if not column.isidentifier() and any(f"{{{column}}}" in text for text in texts):
                raise GraphError(f"{{{column}}} would not be filled in. Write {{item.{column}}}, or rename the column.")

    def inputs_inside(self, inputs: Mapping[str, Any], incoming: int) -> tuple[Mapping[str, Any], int]:
        """A row that lacks an input fails alone. If all do, the run is refused for what the first one lacks."""
        usable = next(filter(self._is_usable, self.rows), self.rows[0])
        return self._inputs(usable), 0

    def _inputs(self, row: Row) -> dict[str, Any]:
        """As in any map, `{item.First name}` reaches a column whose name is more than one word."""
        if self.names_item:
            return {"item": row, **self.shared, **row}
        return {**self.shared, **row}

    def _is_usable(self, row: Row) -> bool:
        try:
            check_inputs(self.crew, self._inputs(row))
        except GraphError:
            return False
        return True


def prepare_rows(
    crew: Crew | Agent[Any],
    rows: Sequence[Row],
    name: str,
    *,
    tolerate: float,
    shared: Row | None = None,
    then: Sequence[Node] = (),
    salts: Sequence[str] = (),
    **options: Any,
) -> Run:
    """A run that has not started, with the crew's own settings. It leaves the crew as it is.

    `name` is the map's. `shared` are inputs that every row gets, and the nodes of `then` get each row's output.
    A row whose salt is new has its tools run again. `options` are `deps`, `llm` and `budget`, as for `Crew.run`.
    """
    if not isinstance(crew, Crew | Agent):
        raise ConfigError(f"Give a Crew or an Agent, not a {type(crew).__name__}. Any other node can go in a Crew.")
    run = crew.prepare_run(**options) if isinstance(crew, Crew) else crew._alone(None, None, False, **options)
    outside = open_groups.set(())  # these nodes join no crew whose `with` block is open
    with Map(name, name, tolerate=tolerate) as each:
        on_row = CrewOnRow(run.plan, rows, shared or {}, salts)
    open_groups.reset(outside)

    # The plans are joined, and not the nodes, since wiring a node would change it.
    first = replace(run.plan, node=on_row, name=CREW, ahead=len(then[:1]))
    first.targets = [replace(run.plan.of(node), after=[(first, ())]) for node in then]
    members = {plan.name: plan for plan in (first, *first.targets)}
    mapped = Plan(each, name, None, {}, members, length=first.length + first.ahead)
    whole = replace(run.plan, members={name: mapped}, length=mapped.length)
    return replace(run, plan=whole, inputs={name: list(rows)}, on_result=None)


@dataclass(frozen=True)
class RowRun:
    """One row's part of such a run. `inside` gives the events of the nodes in the crew."""

    whole: Result
    inputs: Row
    path: NodePath
    inside: Callable[[], list[events.Event]]
    ends: dict[str, events.NodeFinished]  # of the crew and of the nodes after it, by name

    def end_of(self, name: str = CREW) -> events.NodeFinished:
        """A node that the run never reached is `cancelled`, for the run's own reason."""
        if name not in self.ends:
            cause = describe(self.whole._cause) if self.whole._cause else self.whole.status
            reason = f"The run stopped before it: {cause}"
            return events.NodeFinished(self.whole.run_id, name, 0.0, (), "cancelled", error=reason)
        end = self.ends[name]
        error = end.error.replace(f"{label(end.path)} / ", "").removeprefix(f"{label(end.path)} failed: ")
        return replace(end, error=error)

    @cached_property
    def trace(self) -> Trace:
        """The events that a run of the crew alone would have had."""
        end, run_id, depth = self.end_of(), self.whole.run_id, len(self.path) + 1
        graph = self.whole._trace.graph
        crew = replace(graph.members[0].members[0], name=graph.name)
        start = events.RunStarted(run_id, None, end.time - end.seconds, (), crew, dict(self.inputs))
        own = [replace(event, path=event.path[depth:]) for event in self.inside()]

        answered = {event.question for event in own if isinstance(event, events.Answered)}
        asked = [event.question for event in own if isinstance(event, events.Asked)]
        questions = tuple(question for question in asked if question not in answered)
        replayed = [event.reply.usage for event in own if isinstance(event, events.ModelFinished) and event.reused]
        ending = (end.status, end.output, end.error, end.seconds, end.usage, questions)
        last = events.RunFinished(run_id, None, end.time, (), *ending, saved=sum(replayed, ZERO_USAGE))
        return Trace([start, *own, last])

    def result(self) -> Result:
        """It has no crew's name and no calls, so `resume=` takes it for a new run."""
        return Result(self.trace, "", RunStart(dict(self.inputs)), Journal(), None)


def split_rows(whole: Result) -> list[RowRun]:
    """The rows of a run that `prepare_rows` made, in their order."""
    ((name, rows),) = whole._start.inputs.items()
    ends: dict[Any, dict[str, events.NodeFinished]] = defaultdict(dict)
    for event in whole._trace.events:
        match event.path:
            case (_, number, str(member)) if isinstance(event, events.NodeFinished):
                ends[number][member] = event

    @cache  # sorted out when first asked for, since a table needs only the ends
    def inside() -> dict[Any, list[events.Event]]:
        by_row = defaultdict(list)
        for event in whole._trace.events:
            match event.path:
                case (_, number, member, _, *_) if member == CREW:
                    by_row[number].append(event)
        return by_row

    def row_run(number: int, row: Row) -> RowRun:
        return RowRun(whole, row, (name, number), lambda: inside()[number], ends[number])

    return [row_run(number, row) for number, row in enumerate(rows)]
