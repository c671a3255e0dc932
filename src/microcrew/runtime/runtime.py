"""The outer side of the `perform` seam: replay a call or make it, keep to the budget, and tell the listeners."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from microcrew import bridge
from microcrew.engine.calls import MISSING, AskModel, AskPerson, Call, Emit, Note, RunTool
from microcrew.engine.scheduler import Outputs, run_members
from microcrew.engine.scope import Scope, Stopped
from microcrew.models.client import Models
from microcrew.nodes.map import Batch, run_items
from microcrew.records import events
from microcrew.records.calls import (
    Budget,
    Path,
    Question,
    ToolResult,
    address,
    approves,
    changes_in,
    refusal,
    unusable_edit,
)
from microcrew.records.errors import BudgetError, ConfigError, MicrocrewError, StoreError, ToolError
from microcrew.records.events import Event, RunFinished, Status
from microcrew.records.messages import Reply
from microcrew.records.usage import NOTHING, Usage
from microcrew.records.values import as_text, canonical, digest, is_secret
from microcrew.runtime.budget import Cost, Spending, Spent, reached
from microcrew.runtime.engine import Ending, Order
from microcrew.runtime.journal import Journal, Key
from microcrew.runtime.trace import NodeResult

T = TypeVar("T")


class Lost(Exception):
    """It is unknown whether a call has taken effect."""


@dataclass(slots=True)
class Tally:
    """What a running node has cost so far. `reused` is None until it has made a call."""

    started: float
    usage: Usage = NOTHING
    reused: bool | None = None


class Runtime:
    """Drives one run, as the engine's `World`. It does no I/O: a subclass supplies the clock and makes the calls."""

    def __init__(self, order: Order, models: Models) -> None:
        self.order, self.models = order, models
        self.key_format = order.inputs.key_format
        self.journal = Journal(order.recorded, order.keeper, order.inputs, self._identity, order.older)
        self.halted: Exception | None = None
        self.cause: Exception | None = None  # the first failure
        self.questions: dict[Question, Path] = {}  # that nobody was there to answer
        self.spending = Spending(order.budget, order.outer.spending if order.outer else None)
        self._columns: dict[Path, list[str]] = {}  # By which each map last knew its rows.
        self._timed_out: dict[Path, dict[str, str]] = {}  # By node and by what it asked for, each such call's id.
        self.saved = NOTHING  # what the replayed calls cost when they were made
        self.tallies: dict[Path, Tally] = {(): Tally(self.now())}

    # What a subclass supplies.

    def now(self) -> float:
        raise NotImplementedError

    async def make(self, call: Call[T], key: Key) -> T:
        """Raises `Lost` if the machine that was making a call which a person allowed has died."""
        raise NotImplementedError

    async def recall(self, call: Call[Any], key: Key) -> Any:
        """The recorded outcome, or `MISSING`."""
        raise NotImplementedError

    async def ask(self, question: Question) -> Any:
        """A person's answer, or None if nobody is there."""
        raise NotImplementedError

    async def compute(self, fn: Callable[[], T]) -> T:
        return fn()

    async def spread(self, scope: Scope, batch: Batch) -> list[Any]:
        return await run_items(scope, batch)

    # The run.

    async def conduct(self) -> Ending:
        order = self.order
        shown = {name: str(value) if is_secret(value) else value for name, value in order.inputs.inputs.items()}
        self.emit(events.RunStarted, (), order.plan.sketch(), shown, order.inputs.session)
        self._warn_of_unfilled_placeholders()
        scope = Scope.root(self, order.plan, order.environment, order.max_concurrency)
        status, outputs, error = await self._with_notes(scope)
        output = outputs.final if outputs else None
        questions = self._questions_in_order() if status != "done" else ()
        now, tally = self.now(), self.tallies[()]
        ending = (status, output, error, now - tally.started, tally.usage, questions)
        return Ending(RunFinished(order.run_id, None, now, (), *ending, saved=self.saved), self.cause)

    async def _with_notes(self, scope: Scope) -> tuple[Status, Outputs | None, str]:
        """Run the crew, between reading what its last attempt noted and noting the same for the next."""
        functions, has_budget = self.journal.functions, self.order.budget != Budget()
        self.read_code()
        if functions.have_constants:
            functions.pinned = await self.read_note("pinned") or {}
        if has_budget and (spent := await self.read_note("spent")):
            self.spending.spent = Spent(**spent)
            self.write_note("spent", None)

        status, outputs, error = await self.see_out(run_members(scope, ()))

        self.journal.recorded.objects.end()
        self.pin_constants()
        if has_budget and self.questions and not isinstance(self.halted, BudgetError):  # An answer renews no budget.
            self.spending.spent.seconds += self.now() - self.tallies[()].started
            self.write_note("spent", vars(self.spending.spent))
        return status, outputs, error

    def read_code(self) -> None:
        self.journal.functions.add_all(self.order.plan.with_tools())

    def pin_constants(self) -> None:
        if self.journal.functions.pin_what_has_changed():
            self.write_note("pinned", self.journal.functions.pinned)

    async def read_note(self, name: str) -> Any:
        note = await self.recall(Note(()), Key(name))
        return None if note is MISSING else note

    def write_note(self, name: str, note: Any) -> None:
        self.journal.record(Key(name), Note(()), note)

    async def rows(self, scope: Scope, items: Sequence[Any], over: object) -> list[str]:
        """The rows of a table are known by the columns that it had when it was first run."""
        if not (items and all(isinstance(item, Mapping) for item in items)):
            return self.journal.rows(items, None)
        name = f"columns {digest(scope.key_path)}"
        present = {str(column) for item in items for column in item}
        columns = noted = await self.read_note(name)
        in_any_round = address(scope.key_path)
        columns = columns or self._columns.get(in_any_round)
        if columns is None and self.order.older:
            columns = self.order.older.columns(over)
        if not columns or not present.issuperset(columns):
            columns = sorted(present)
        if columns != noted:
            self.write_note(name, columns)
        self._columns[in_any_round] = columns
        return self.journal.rows(items, columns)

    async def see_out(self, work: Awaitable[T]) -> tuple[Status, T | None, str]:
        """How some work ended, its value, and its error."""
        task = asyncio.ensure_future(work)
        seconds = self.order.budget.seconds
        try:
            async with asyncio.timeout(None if seconds is None else seconds - self.spending.spent.seconds):
                return "done", await asyncio.shield(task), ""
        except Stopped as stop:
            self.cause = stop.failures[0][1] if stop.failures else None
            return stop.status, None, str(stop)
        except TimeoutError:
            self.halted = self.cause = reached(self.order.budget, "seconds")
            return "failed", None, str(self.cause)
        except asyncio.CancelledError:
            self.halted = MicrocrewError("The run was cancelled.")
            return "cancelled", None, ""
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    def _warn_of_unfilled_placeholders(self) -> None:
        if self.order.inputs.inputs:
            return
        names = [name for plan in self.order.plan.walk() for name in plan.node.placeholders()]
        if unfilled := [name for name in names if "." not in name and name not in ("item", "message")]:
            text = f"The run has no inputs, so {{{unfilled[0]}}} is sent as it is. Pass it to run(), also to resume."
            self.emit(events.Notice, (), text)

    def _questions_in_order(self) -> tuple[Question, ...]:
        """As the graph has their nodes, so that it does not matter which was reached first."""
        places = {plan.name: place for place, plan in enumerate(self.order.plan.walk())} if self.questions else {}

        def place(question: Question) -> list[int]:
            return [places.get(part, 0) if isinstance(part, str) else part for part in self.questions[question]]

        return tuple(sorted(self.questions, key=place))

    # One call.

    async def perform(self, call: Call[T], key_path: Path) -> T:
        key, emit = self.journal.key(call, key_path), self.emitter(call.path)
        outcome: T = await self.recall(call, key)
        reused = outcome is not MISSING
        if reused:
            self._report_start(call, reused)
            self.saved += call.usage(outcome)
        else:
            outcome = self.journal.record(key, call, await self._execute(call, key))
        if isinstance(call, RunTool) and isinstance(outcome, ToolResult):
            self._note_time_out(call, key, outcome)
        await self._flush()
        call.report_end(emit, outcome, reused)
        return outcome

    def _report_start(self, call: Call[Any], reused: bool) -> None:
        if isinstance(call, AskModel):
            new = call.messages[call.known :]
            self.emit(events.ModelStarted, call.path, self._model_name(call.llm), new, call.tools, call.schema)
        self.count(call.path, NOTHING, reused)

    def _execute(self, call: Call[T], key: Key) -> Awaitable[Any]:
        if self.halted:
            raise self.halted
        if isinstance(call, AskModel):
            return self._ask_model(call, key)
        self._report_start(call, reused=False)
        if isinstance(call, AskPerson):
            return self._ask_person(call, key)
        if type(call) is RunTool:
            return self._use_tool(call, key)
        return self._run_code(call, key, self._call_id(key))

    async def _ask_model(self, call: AskModel, key: Key) -> Reply:
        most = self.most_cost(call) if self.spending.reserves else Cost()
        try:
            await self.spending.admit(most)
        except BudgetError as error:
            self.halted = self.halted or error
            raise self.halted from None
        reply = None
        try:
            if self.halted:  # The run was stopped while this request waited.
                raise self.halted
            self._report_start(call, reused=False)
            reply = await self.make(call, key)
        finally:
            self.spending.settle(most, call, reply)
        self.count(call.path, reply.usage, reused=False)
        return reply

    def most_cost(self, call: AskModel) -> Cost:
        return Cost(*self.models.most_cost(call.llm, call, self.spending.counts_dollars))

    async def _ask_person(self, call: AskPerson, key: Key) -> str:
        return as_text(await self._consult(call.question(key.question_id), call.path))

    async def _run_code(self, call: Call[T], key: Key, call_id: str) -> T:
        """Call a tool or a step. Any run that it starts counts in this one's usage and budget."""
        current = bridge.CurrentCall(call_id, self.spending)
        outside = bridge.current_call.set(current)
        try:
            outcome = await self.make(call, key)
        finally:
            with suppress(ValueError):  # The event loop is gone, and this coroutine is being collected.
                bridge.current_call.reset(outside)
            for usage in current.usages:
                self.count(call.path, usage, reused=False)
        if current.usages and self.spending.refusal and isinstance(outcome, ToolResult) and outcome.failed:
            self.halted = self.halted or self.spending.refusal
            raise self.halted  # Were that failure recorded, a resume with a larger budget would replay it.
        return outcome

    def _call_id(self, key: Key, *more: Any) -> str:
        return digest([self.order.inputs.salt or self.order.run_id, key.name, *more])

    # Tools and approvals.

    async def _use_tool(self, call: RunTool, key: Key) -> ToolResult:
        first_id = self._timed_out.get(call.path, {}).get(canonical([call.name, call.arguments]))
        call.approve = call.approve or key.question_id in self.order.answers  # A no holds even if the rule has changed.
        call.is_repeat = bool(first_id) and not call.approve
        if call.is_repeat or not (call.approve or call.was_approved):
            return await self._run_code(call, key, first_id or self._call_id(key))
        while True:
            with suppress(Lost):
                return await self._use_once(call, key, first_id)

    async def _use_once(self, call: RunTool, key: Key, first_id: str | None) -> ToolResult:
        """Make a call that a person allows. It is written down first, so that it is never made again unasked."""
        name = f"started {key.name}"
        times, changes = await self.read_note(name) or (0, {})
        in_doubt = bool(times or first_id)
        if call.approve or in_doubt:
            question_id = digest([key.name, times])[:12] if times else key.question_id
            answer = await self._consult(call.edited(changes).question(question_id, in_doubt), call.path)
            if not (approves(answer) or changes_in(answer) is not None):
                return refusal(answer, in_doubt)
            changes = changes | (changes_in(answer) or {})
        try:
            allowed = call.edited(changes) if changes else call
        except ToolError as error:
            return unusable_edit(error)
        self.write_note(name, [times + 1, changes])
        await self._flush()
        return await self._run_code(allowed, key, first_id or self._call_id(key, *filter(None, [changes])))

    def _note_time_out(self, call: RunTool, key: Key, result: ToolResult) -> None:
        """A model that was told of a time-out may well make the same call again, which must not act twice."""
        if not (result.timed_out or call.path in self._timed_out):
            return
        timed_out = self._timed_out.setdefault(call.path, {})
        for arguments in (call.arguments, result.edited or call.arguments):
            if result.timed_out:
                timed_out.setdefault(canonical([call.name, arguments]), self._call_id(key))
            else:
                timed_out.pop(canonical([call.name, arguments]), None)

    async def _consult(self, question: Question, path: Path) -> Any:
        answer = self.order.answers.pop(question.id, None)
        if answer is not None:
            return _meant_for(question, answer)
        self.emit(events.Asked, path, question)
        self.questions[question] = path
        try:
            answer = await self.ask(question)
        except BaseException:
            del self.questions[question]
            raise
        if answer is None:
            raise Stopped
        del self.questions[question]
        self.emit(events.Answered, path, question)
        return _meant_for(question, answer)

    async def _flush(self) -> None:
        try:
            if self.journal.keeper:
                await self.journal.keeper.flush()
        except StoreError as error:
            self.halted = self.halted or error  # going on would do work that a crash could not recover
            raise Stopped([((), self.halted)]) from error

    def retract(self, path: Path) -> None:
        self.journal.retract(path)

    def result_at(self, path: Path) -> NodeResult:
        return self.order.trace.result_at(path)

    def _model_name(self, llm: Any) -> str:
        return self.models.chain(llm)[0].name

    def _identity(self, llm: Any) -> str:
        return self.models.chain(llm)[0].identity

    # Events.

    def emit(self, kind: type[Event], path: Path, *fields: Any) -> None:
        node = path[-1] if path else None
        if isinstance(node, int):
            node = address(path)[-1]
        self.order.tell(kind(self.order.run_id, node, self.now(), path, *fields))

    def emitter(self, path: Path) -> Emit:
        return lambda kind, *fields: self.emit(kind, path, *fields)

    def start(self, path: Path) -> None:
        self.tallies[path] = Tally(self.now())
        self.emit(events.NodeStarted, path)

    def finish(self, path: Path, status: Status, output: Any = None, error: str = "") -> None:
        self.journal.close_node(path)
        self._timed_out.pop(path, None)
        tally = self.tallies.pop(path, None)
        if tally is None:  # it never started
            self.emit(events.NodeFinished, path, status, output, error)
            return
        seconds, reused = self.now() - tally.started, bool(tally.reused) and status == "done"
        self.emit(events.NodeFinished, path, status, output, error, seconds, tally.usage, reused)

    def count(self, path: Path, usage: Usage, reused: bool) -> None:
        """Count a call for its node, each group around that, and the run."""
        for depth in range(len(path) + 1):
            if tally := self.tallies.get(path[:depth]):
                tally.reused = reused and tally.reused is not False
                if usage is not NOTHING:
                    tally.usage += usage


def _meant_for(question: Question, answer: Any) -> Any:
    if question.approval and changes_in(answer) is not None and answer["question"] != question.id:
        raise ConfigError(f"That edit was made of another question. Answer this one: {question.text}")
    return answer
