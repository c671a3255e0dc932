"""Running a crew once for each row of a table: a `Map` whose one member is the crew, with the row as its inputs."""

from __future__ import annotations

import contextvars
import logging
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from microcrew import events
from microcrew._core.context import RunStart
from microcrew._core.graph import Group, Node, Plan, check_inputs
from microcrew._core.journal import Journal, Key
from microcrew._core.prompts import input_of
from microcrew._core.scheduler import GroupState, MapItems, Output, Scope, Stopped, Upstream, numbered, run_members
from microcrew._core.trace import Trace
from microcrew._messages import ZERO_USAGE, NodePath, ToolResult, label
from microcrew._run import Inputs, Run
from microcrew._tables.finished import FinishedRows
from microcrew._tables.reading import Source, read_source
from microcrew._tables.table import RowEnd, Table, cause_of, column_names
from microcrew._values import is_missing, rows_of
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import ConfigError, GraphError, NodeError, RunError, describe
from microcrew.nodes import Map
from microcrew.result import Result
from microcrew.views import in_notebook
from microcrew.views.console import Terminal
from microcrew.views.words import count, harmless

Row = Mapping[str, Any]
ROWS, CREW = "rows", "crew"  # The names of a table's map, and of the crew inside it. They are in every call's key.
SHARED, SALTS = "shared inputs", "salts"  # The run's inputs besides the rows.
FIRST_ROWS = 10  # If this many all fail alike, a table stops.


class TableRun:
    """What `each` and `--each` do. A mistake in the rows or the options is refused here, or as the run starts."""

    def __init__(
        self,
        crew: Crew | Agent[Any],
        rows: Any,
        inputs: Inputs = None,
        *,
        key: str | Sequence[str] | None = None,
        limit: int | None = None,
        tolerate: float = 0,
        verbose: bool | None = None,
        **options: Any,
    ) -> None:
        if options.get("session"):
            raise ConfigError("A table's rows are no conversation. Leave out the session.")
        if not (limit is None or (type(limit) is int and limit >= 1)):
            raise ConfigError(f"limit={limit!r} would run nothing. Give a number of rows from 1 up.")
        if not isinstance(inputs, Mapping | str | None):
            raise GraphError(f"inputs must be a dict or a string, not {type(inputs).__name__}.")
        if isinstance(options.get("resume"), Table):
            options["resume"] = options["resume"].result
        self.crew = crew
        self.source = read_source(rows) if isinstance(rows, str | os.PathLike) else Source(_checked(rows_of(rows)))
        self.frame = rows[:] if hasattr(rows, "columns") else None  # A column that is added later is not in it.

        shared = {"message": inputs} if isinstance(inputs, str) else inputs
        table = {"key": key, "limit": limit}
        run = prepare_rows(crew, self.source.rows, ROWS, tolerate=tolerate, shared=shared, table=table, **options)
        run.verbose = getattr(crew, "verbose", True) if verbose is None else verbose
        if run.store and not (run.run_id or run.resume):
            run.run_id = f"each-{run.crew_name}"
        self.prepared = run
        inside = run.plan.members[ROWS].members[CREW].with_tools()
        if "message" not in {*self.source.rows[0], *(shared or ())} and all(map(_takes_no_input, inside)):
            self.source.notes.append("The crew names no column, so no model is shown the rows. Write {column} in it.")

    def run(self) -> Table:
        self._warn()
        try:
            self.prepared.run()
        except (RunError, KeyboardInterrupt):
            if not self.prepared.result:
                raise
        return self._table()

    async def arun(self) -> Table:
        self._warn()
        try:
            with suppress(RunError):
                await self.prepared.arun()
        except BaseException:
            if self.prepared.result and isinstance(self.crew, Crew):  # A cancelled task can return no table.
                self.crew.last_result = self.prepared.result
            raise
        return self._table()

    def _warn(self) -> None:
        for note in self.source.notes:
            logging.getLogger("microcrew").warning("%s", harmless(note))

    def _table(self) -> Table:
        result, each = self.prepared.result, self.prepared.plan.members[ROWS].node
        assert result
        assert isinstance(each, TableMap)
        why = result.error or "the run was interrupted"
        wanted = len(self.source.rows[: each.limit])
        ends = [RowEnd("pending", error=f"not run: {why}")] * wanted
        ends += [RowEnd("pending", error="not run")] * (len(self.source.rows) - wanted)
        for index, output in each.finished.items():
            ends[index] = RowEnd("done", output)
        indexes = [index for index in range(wanted) if index not in each.finished]
        for event in result._trace.events:
            if isinstance(event, events.NodeFinished) and event.path[2:] == (CREW,):
                end = RowEnd(event.status, event.output, event.error and _own_error(event))
                if end.status == "paused":
                    end = RowEnd("pending", error="not finished: it waits for an answer")
                elif end.status == "cancelled" or end.error.endswith(why):
                    end = RowEnd("pending", error=f"not finished: {why}")
                ends[indexes[int(event.path[1])]] = end
        table = Table(result, self.source, self.frame, ends)
        if self.prepared.verbose and not in_notebook():
            Terminal(None).write(harmless(f"{table}\n"))
        return table


def _checked(rows: Any) -> list[dict[str, Any]]:
    """Rows whose columns are named by text, and whose missing cells are None."""
    if isinstance(rows, Mapping) or not isinstance(rows, Iterable):
        raise ConfigError(f"The rows are a {type(rows).__name__}. Give a list of dicts, a frame or a file's path.")
    checked = []
    for number, row in enumerate(rows, 1):
        if not isinstance(row, Mapping):
            raise ConfigError(f'Row {number} is a {type(row).__name__}. Give each row as {{"column": cell}}.')
        checked.append({str(name): None if is_missing(cell) else cell for name, cell in row.items()})
    if not checked:
        raise ConfigError("The table has no rows. Give at least one.")
    return checked


def _takes_no_input(plan: Plan) -> bool:
    return plan.node.kind in ("crew", "loop", "agent") and not (plan.node.placeholders() or plan.node.toolset())


def _own_error(end: events.NodeFinished) -> str:
    """An error without the path of its row."""
    return end.error.replace(f"{label(end.path)} / ", "").removeprefix(f"{label(end.path)} failed: ")


# The two nodes that stand around the crew. They are made anew for each run, and so may hold its state.


class TableMap(Map):
    """Unlike a plain map it tries every row, and `tolerate` only decides how it ends."""

    def __init__(self, name: str, tolerate: float, key: str | Sequence[str] | None, limit: int | None) -> None:
        super().__init__(name, name, tolerate=tolerate, key=key)
        self.limit = limit
        self.finished: dict[int, Any] = {}  # By index, the outputs of the rows that did not have to be replayed.

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        context, inputs = scope.context, dict(scope.group.inputs)
        rows = inputs.pop(self.name)
        scope.group = replace(scope.group, inputs=inputs)  # Or else each child workflow would be sent every row.
        contents = await context.rows(scope, rows, self.over, self._key_columns)
        keys = numbered(self._keys(rows) or contents)[: self.limit]

        earlier, on_row = FinishedRows(context), scope.plan.members[CREW].node
        assert isinstance(on_row, CrewOnRow)
        await earlier.read(on_row.crew, inputs, rows, keys)
        self.finished = earlier.outputs
        if self.finished:
            scope.emit(events.Notice, f"{count(len(self.finished), 'row')} finished earlier, and have not changed.")
        todo = [index for index in range(len(keys)) if index not in self.finished]
        scope.emit(events.MapStarted, len(todo))
        own_contents = [contents[n] for n in todo] if self.key else ()
        items = MapItems([rows[n] for n in todo], [keys[n] for n in todo], contents=own_contents)
        ends = await context.run_map(scope, items)
        outputs = {index: end for index, end in zip(todo, ends, strict=True) if not isinstance(end, Stopped)}
        earlier.write(outputs, todo)

        stops = [end for end in ends if isinstance(end, Stopped)]
        failed = sum(bool(stop.failures) for stop in stops)
        error = context.halted or next((stop.failures[0][1] for stop in stops if items.is_hopeless([stop])), None)
        if not error and failed > (self._may_fail(len(keys)) or 0):
            error = NodeError(f"{failed:,} of {count(len(keys), 'row')} failed, and tolerate is {self.tolerate}.")
        if error or failed < len(stops):
            raise Stopped([((), error)] if error else ())
        return Output([outputs.get(index) for index in todo])

    def definition(self) -> dict[str, Any]:
        return super().definition() | {"limit": self.limit}


class CrewOnRow(Group):
    """Runs a crew's members as a run of their own would: they see the row as the inputs, and nothing of the map.

    `settings` are the arguments of `plan_rows` by which a worker on another machine makes the same plan.
    """

    kind = "crew"

    def __init__(self, crew: Plan, settings: dict[str, Any]) -> None:
        self.crew, self.settings = crew, settings
        self.nodes = [plan.node for plan in crew.with_tools()]
        names = [name for node in self.nodes for name in (*node.placeholders(), *node.parameters())]
        self.names_item = "item" in map(input_of, names)
        # The errors of a table's first rows, until it is known whether to go on.
        self.first_errors: list[str] | None = [] if settings["table"] else None
        super().__init__(CREW)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        await self._stop_if_all_fail(scope)
        try:
            output = await self._run_row(scope)
        except Exception as error:
            if self.first_errors is not None and int(scope.path[-2]) < FIRST_ROWS and str(error):
                self.first_errors.append(str(error).replace(f"{label(scope.path)} / ", ""))
            raise
        self.first_errors = None
        return output

    async def _stop_if_all_fail(self, scope: Scope) -> None:
        """It stops only once for one cause, since the bad rows may just be those at the top."""
        if not self.first_errors or len(self.first_errors) < FIRST_ROWS:
            return
        errors, self.first_errors = self.first_errors, None
        causes = sorted(set(map(cause_of, errors)))
        if len(causes) == 1 and await scope.context.read_note("stopped early") != causes:
            scope.context.write_note("stopped early", causes)
            advice = "Mend that, or resume the table to try the others."
            scope.context.halted = NodeError(f"The first {FIRST_ROWS} rows all failed alike ({errors[0]}). {advice}")

    async def _run_row(self, scope: Scope) -> Any:
        given = scope.group.inputs
        inputs = self._inputs(given["item"], given)
        check_inputs(self.crew, inputs)
        assert scope.group.row
        salt = given[SALTS][int(scope.path[-2])] if SALTS in given else ""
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
        for column in map(str, column_names(inputs[self.settings["name"]])):
            if column in inputs.get(SHARED, ()):
                raise GraphError(f"{column!r} is both a column and an input for every row. Rename or drop one.")
            if not column.isidentifier() and any(f"{{{column}}}" in text for text in texts):
                raise GraphError(f"{{{column}}} would not be filled in. Write {{item.{column}}}, or rename the column.")

    def inputs_inside(self, inputs: Mapping[str, Any], incoming: int) -> tuple[Mapping[str, Any], int]:
        """A row that lacks an input fails alone. If all do, the run is refused for what the first one lacks."""
        rows = inputs[self.settings["name"]]
        for row in rows:
            with suppress(GraphError):
                check_inputs(self.crew, self._inputs(row, inputs))
                return self._inputs(row, inputs), 0
        return self._inputs(rows[0], inputs), 0

    def _inputs(self, row: Row, given: Mapping[str, Any]) -> dict[str, Any]:
        """As in any map, `{item.First name}` reaches a column whose name is more than one word."""
        inputs = {**given.get(SHARED, {}), **row}
        return {"item": row, **inputs} if self.names_item else inputs


def plan_rows(crew: Plan, name: str, tolerate: float, table: dict[str, Any] | None, then: Sequence[Node] = ()) -> Plan:
    """The plan of a crew inside a map. The plans are joined, and not the nodes, since wiring a node would change it."""
    outside = contextvars.Context()  # The new nodes join no crew whose `with` block is open.
    on_row = outside.run(CrewOnRow, crew, {"name": name, "tolerate": tolerate, "table": table})
    each = outside.run(lambda: TableMap(name, tolerate, **table) if table else Map(name, name, tolerate=tolerate))
    each.add_agent(on_row)
    first = replace(crew, node=on_row, name=CREW, ahead=len(then[:1]))
    first.targets = [replace(crew.of(node), after=[(first, ())]) for node in then]
    members = {plan.name: plan for plan in (first, *first.targets)}
    mapped = Plan(each, name, None, {}, members, length=first.length + first.ahead)
    return replace(crew, members={name: mapped}, length=mapped.length)


def prepare_rows(
    crew: Crew | Agent[Any],
    rows: Sequence[Row],
    name: str,
    *,
    tolerate: float,
    shared: Row | None = None,
    then: Sequence[Node] = (),
    salts: Sequence[str] = (),
    table: dict[str, Any] | None = None,
    **options: Any,
) -> Run:
    """A run that has not started, with the crew's own settings. It leaves the crew as it is.

    `name` is the map's. `shared` are inputs that every row gets, and the nodes of `then` get each row's output.
    A row whose salt is new has its tools run again. `table` has the `key` and `limit` of a `TableMap`.
    `options` are those of `Crew.run`.
    """
    if not isinstance(crew, Crew | Agent):
        raise ConfigError(f"Give a Crew or an Agent, not a {type(crew).__name__}. Any other node can go in a Crew.")
    around = crew if isinstance(crew, Crew) else contextvars.Context().run(Crew, crew.name, verbose=False)
    run = around.prepare_run(**options)
    inner = run.plan
    if isinstance(crew, Agent):
        alone = crew._alone(None, None, False, deps=options.get("deps"), llm=options.get("llm"))
        inner, run.on_question = replace(alone.plan, node=around), alone.on_question
    whole = replace(plan_rows(inner, name, tolerate, table, then), llm=run.plan.llm)
    others: dict[str, Any] = {SHARED: dict(shared or {}), SALTS: list(salts)}
    inputs = {name: list(rows)} | {name: value for name, value in others.items() if value}
    return replace(run, plan=whole, inputs=inputs, on_result=None)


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
        return replace(self.ends[name], error=_own_error(self.ends[name]))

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
    name, rows = next(iter(whole._start.inputs.items()))
    ends: dict[Any, dict[str, events.NodeFinished]] = defaultdict(dict)
    for event in whole._trace.events:
        match event.path:
            case (_, number, str(member)) if isinstance(event, events.NodeFinished):
                ends[number][member] = event

    @cache  # These are sorted out when first asked for, since most callers need only the ends.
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
