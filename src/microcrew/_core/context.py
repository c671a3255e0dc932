"""The context of one run. Each call of a node goes through `RunContext.perform`, which replays it or makes it."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

from microcrew import _sync, events
from microcrew._core.budget import Cost, Spending, Spent, reached
from microcrew._core.calls import MISSING, AskModel, AskPerson, Call, Note, Resources, RunTool
from microcrew._core.graph import Plan
from microcrew._core.journal import Journal, Key, Unfinished
from microcrew._core.scheduler import GroupState, MapItems, Outputs, Scope, Stopped, run_items, run_members
from microcrew._core.trace import Trace
from microcrew._messages import (
    ZERO_USAGE,
    Budget,
    Message,
    NodePath,
    Question,
    Reply,
    ToolResult,
    Usage,
    address,
    approves,
    changes_in,
    name_in_session,
    refusal,
    unusable_edit,
)
from microcrew._models.client import ModelClient
from microcrew._values import Codec, NotAValue, as_text, canonical, content_of, digest, hasher, is_secret, jsonable
from microcrew.errors import BudgetError, ConfigError, GraphError, MicrocrewError, StoreError, ToolError
from microcrew.events import Emit, Event, RunFinished, Status
from microcrew.tools import Attempt

if TYPE_CHECKING:
    from microcrew._core.rows import KnownRows
    from microcrew._schemas import OutputType

T = TypeVar("T")
Ask = Callable[[Question], Awaitable[Any]]  # It gives a person's answer, or None if nobody is there.

NO_BUDGET = Budget()
TOOLS_PER_SLOT = 2  # This many tool calls may be at work in the whole run, for each node that may be.
KEY_FORMAT = 3


@dataclass(frozen=True)
class RunStart:
    """Kept with a run, so that it resumes as it began even if its session has moved on."""

    inputs: dict[str, Any] = field(default_factory=dict)
    session: str | None = None
    turns: tuple[Message, ...] = ()
    key_format: int = KEY_FORMAT  # The oldest that the run's journal may hold.
    salt: str = ""  # Makes the run's call ids differ from those of every other run.
    deps: tuple[str, ...] = ()  # The names of those that it was given.
    reruns: dict[str, str] = field(default_factory=dict)  # By node, what the latest `rerun=` added to its keys.
    rerunning: tuple[str, ...] = ()  # What `rerun=` named in the latest attempt.
    histories: dict[str, tuple[Message, ...]] = field(default_factory=dict)  # By agent, if not just `turns`.
    last_turn: str = ""  # The id of the session's run before this one.

    def as_json(self) -> Any:
        inputs = {}
        for name, value in self.inputs.items():
            try:
                inputs[name] = Codec().encode(value)
            except NotAValue as error:
                raise GraphError(
                    f"The input {name!r} can't be stored as JSON ({error}). Pass plain data, a dataclass or a "
                    "pydantic model. A connection or a client goes in deps=."
                ) from error
        return jsonable(replace(self, inputs={})) | {"inputs": inputs}


@dataclass(kw_only=True)
class RunOptions:
    """All that the core needs to know of a run. They are made once, and handed down."""

    plan: Plan
    run_id: str = ""
    max_concurrency: int = 32
    budget: Budget = field(default_factory=Budget)
    answers: Mapping[str, Any] = field(default_factory=dict)
    start: RunStart = field(default_factory=RunStart)
    group: GroupState = field(default_factory=lambda: GroupState({}))  # That of the crew's own members.
    emit: Callable[[Event], None] = lambda event: None  # It gets every event but the last.
    ask: Ask | None = None
    read_session: Callable[[str], Awaitable[list[Message]]] | None = None  # All that an agent has seen of it.
    deltas: bool = False  # Whether replies are streamed.
    trace: Trace = field(default_factory=Trace)  # The events so far.


class Ending(NamedTuple):
    event: RunFinished
    cause: Exception | None = None  # The first failure.


class WorkerLost(Exception):
    """It is unknown whether a call has taken effect."""


@dataclass(slots=True)
class NodeTotals:
    """What a running node has cost so far. `reused` is None until it has made a call."""

    started: float
    usage: Usage = ZERO_USAGE
    reused: bool | None = None
    cut_short: bool = False


class RunContext:
    """Takes one run to its end in this process. On Temporal, a subclass has the calls made by workers."""

    is_local = True

    def __init__(
        self, options: RunOptions, journal: Journal, client: ModelClient, outer: Spending | None = None
    ) -> None:
        self.options, self.journal, self.client = options, journal, client
        self.key_format = options.start.key_format
        self.halted: Exception | None = None  # Why nothing new may start.
        self.cause: Exception | None = None  # The first failure.
        self.questions: dict[Question, NodePath] = {}  # Those that nobody was there to answer.
        self.spending = Spending(options.budget, outer)
        self.saved = ZERO_USAGE  # What the replayed calls cost when they were made.
        self.totals: dict[NodePath, NodeTotals] = {(): NodeTotals(self.now())}
        self._answers = dict(options.answers)
        self._tool_slots = asyncio.Semaphore(TOOLS_PER_SLOT * options.max_concurrency)
        self._last_round: dict[NodePath, KnownRows] = {}  # The table of each map in a loop.
        # The tool calls that timed out, by node: each one's id by what was asked for, and each one by its id.
        self._timed_out: dict[NodePath, dict[str, str]] = {}
        self._overdue: dict[NodePath, dict[str, Attempt]] = {}

    # The run.

    async def run(self) -> Ending:
        options = self.options
        shown = {name: str(value) if is_secret(value) else value for name, value in options.start.inputs.items()}
        self.emit(events.RunStarted, (), options.plan.outline(), shown, options.start.session)
        self._warn_of_unfilled_placeholders()
        scope = Scope.root(self, options.plan, options.group, options.max_concurrency)
        status, outputs, error = await self._run_graph(scope)
        output = outputs.final if outputs else None
        questions = self._questions_in_order() if status != "done" else ()
        now, totals = self.now(), self.totals[()]
        ending = (status, output, error, now - totals.started, totals.usage, questions)
        return Ending(RunFinished(options.run_id, None, now, (), *ending, saved=self.saved), self.cause)

    async def _run_graph(self, scope: Scope) -> tuple[Status, Outputs | None, str]:
        """Run the crew, between reading what its last attempt noted and noting the same for the next."""
        functions, has_budget = self.journal.functions, self.options.budget != NO_BUDGET
        if functions.have_constants:
            functions.pinned = await self.read_note("pinned") or {}
        if has_budget and (spent := await self.read_note("spent")):
            self.spending.spent = Spent(**spent)
            self.write_note("spent", None)

        status, outputs, error = await self.wait_for_end(run_members(scope, ()))

        self.pin_constants()
        if has_budget and self.questions and not isinstance(self.halted, BudgetError):  # An answer renews no budget.
            self.spending.spent.seconds += self.now() - self.totals[()].started
            self.write_note("spent", vars(self.spending.spent))
        return status, outputs, error

    def pin_constants(self) -> None:
        if self.journal.functions.pin_what_has_changed():
            self.write_note("pinned", self.journal.functions.pinned)

    async def read_note(self, name: str) -> Any:
        note = await self.recall(Note(()), Key(name))
        return None if note is MISSING else note

    def write_note(self, name: str, note: Any) -> None:
        self.journal.record(Key(name), Note(()), note)

    async def rows(self, scope: Scope, items: Sequence[Any], over: object, key: list[str]) -> list[str]:
        """What each item of a map is known by: its content or, in a table, its cells in the first columns."""
        from microcrew._core.rows import KnownRows

        older, name_object = self.journal.older, self.journal.objects.name
        if not (items and all(isinstance(item, Mapping) for item in items)):
            if older:
                return [older.row(item, None) for item in items]
            return [hasher(content_of(item, name_object)).hexdigest() for item in items]

        name, in_any_round = f"columns {digest(scope.key_path)}", address(scope.key_path)
        noted = await self.read_note(name)
        unnoted = self._last_round.get(in_any_round) or KnownRows((older and older.columns(over)) or [], [], [])
        first_key, *known = noted or [key, *unnoted]
        if first_key != key:
            raise ConfigError(
                f"This table was first run with key={first_key or None!r}. With another key its rows would be taken "
                "for new ones, and their tools would run again. Give that key, or start a new run."
            )
        table = KnownRows(*known).updated(items, name_object)
        if [key, *table] != noted:
            self.write_note(name, [key, *table])
        table = table._replace(rows=table.rows[: len(items)])
        if in_any_round != scope.key_path:
            self._last_round[in_any_round] = table
        if older:
            return [older.row(item, table.columns) for item in items]
        return [hasher(row).hexdigest() for row in table.rows]

    async def wait_for_end(self, work: Awaitable[T]) -> tuple[Status, T | None, str]:
        """How some work ended, its value, and its error."""
        task = asyncio.ensure_future(work)
        seconds = self.options.budget.seconds
        try:
            async with asyncio.timeout(None if seconds is None else seconds - self.spending.spent.seconds):
                return "done", await asyncio.shield(task), ""
        except Stopped as stop:
            self.cause = stop.failures[0][1] if stop.failures else None
            return stop.status, None, str(stop)
        except TimeoutError:
            self.halted = self.cause = reached(self.options.budget, "seconds")
            return "failed", None, str(self.cause)
        except asyncio.CancelledError:
            self.halted = MicrocrewError("The run was cancelled.")
            return "cancelled", None, ""
        finally:
            if task.cancel():
                await asyncio.gather(task, return_exceptions=True)

    def _warn_of_unfilled_placeholders(self) -> None:
        if self.options.start.inputs:
            return
        names = [name for plan in self.options.plan.walk() for name in plan.node.placeholders()]
        if unfilled := [name for name in names if "." not in name and name not in ("item", "message")]:
            text = f"The run has no inputs, so {{{unfilled[0]}}} is sent as it is. Pass it to run(), also to resume."
            self.emit(events.Notice, (), text)

    def _questions_in_order(self) -> tuple[Question, ...]:
        """As the graph has their nodes, so that it does not matter which was reached first."""
        places = {plan.name: place for place, plan in enumerate(self.options.plan.walk())} if self.questions else {}

        def place(question: Question) -> list[int]:
            return [places.get(part, 0) if isinstance(part, str) else part for part in self.questions[question]]

        return tuple(sorted(self.questions, key=place))

    # One call.

    async def perform(self, call: Call[T], scope: Scope) -> T:
        """The outcome of a call: from the journal, or else by making the call and recording it."""
        if isinstance(call, AskModel):
            call.identity = self.client.endpoints(call.llm)[0].identity
        key = self.journal.key(call, scope.key_path)
        outcome: T = await self.recall(call, key)
        reused = outcome is not MISSING
        if reused:
            self._report_start(call, reused)
            self.saved += call.usage(outcome)
        else:
            outcome = self.journal.record(key, call, await self._start_call(call, key))
        if isinstance(call, RunTool) and isinstance(outcome, ToolResult):
            self._note_time_out(call, key, outcome)
            if call.row and call.row.tool_calls is not None:
                call.row.tool_calls.append((call.name, key, outcome))
        await self._flush()
        call.report_end(self.emitter(call.path), outcome, reused)
        return outcome

    def _report_start(self, call: Call[Any], reused: bool) -> None:
        if isinstance(call, AskModel):
            new = call.messages[call.reported :]
            self.emit(
                events.ModelStarted, call.path, self.client.endpoints(call.llm)[0].name, new, call.tools, call.schema
            )
        self.count(call.path, ZERO_USAGE, reused)

    def _start_call(self, call: Call[T], key: Key) -> Awaitable[Any]:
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
        most = self.max_cost(call) if self.spending.reserves else Cost()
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
            reply = await self.dispatch(call, key)
        finally:
            self.spending.settle(most, call, reply)
        self.count(call.path, reply.usage, reused=False)
        return reply

    def max_cost(self, call: AskModel) -> Cost:
        return Cost(*self.client.max_cost(call.llm, call, self.spending.counts_dollars))

    async def _ask_person(self, call: AskPerson, key: Key) -> str:
        return as_text(await self._consult(call.question(key.question_id), call.path))

    async def _run_code(self, call: Call[T], key: Key, call_id: str) -> T:
        """Call a tool or a step. Any run that it starts counts in this one's usage and budget."""
        current = _sync.CurrentCall(call_id, self.spending)
        outside = _sync.current_call.set(current)
        try:
            outcome = await self.dispatch(call, key)
        finally:
            with suppress(ValueError):  # The event loop is gone, and this coroutine is being collected.
                _sync.current_call.reset(outside)
            for usage in current.usages:
                self.count(call.path, usage, reused=False)
        if current.usages and self.spending.refusal and isinstance(outcome, ToolResult) and outcome.failed:
            self.halted = self.halted or self.spending.refusal
            raise self.halted  # Were that failure recorded, a resume with a larger budget would replay it.
        return outcome

    def _call_id(self, key: Key, *more: Any) -> str:
        return digest([self.options.start.salt or self.options.run_id, key.name, *more])

    # Tools and approvals.

    async def _use_tool(self, call: RunTool, key: Key) -> ToolResult:
        first_id = self._timed_out.get(call.path, {}).get(canonical([call.name, call.arguments]))
        call.approve = call.approve or key.question_id in self._answers  # A no holds even if the rule has changed.
        call.is_repeat = bool(first_id) and not call.approve
        if call.is_repeat or not (call.approve or call.was_approved):
            return await self._run_code(call, key, first_id or self._call_id(key))
        while True:
            with suppress(WorkerLost):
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

    async def _consult(self, question: Question, path: NodePath) -> Any:
        answer = self._answers.pop(question.id, None)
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
            if self.journal.store:
                await self.journal.store.flush()
        except StoreError as error:
            self.halted = self.halted or error  # going on would do work that a crash could not recover
            raise Stopped([((), self.halted)]) from error

    @asynccontextmanager
    async def _tool_slot(self) -> AsyncIterator[None]:
        """A call that had to wait starts only once the one before it is stored, and so never during an outage."""
        has_to_wait = self._tool_slots.locked()
        async with self._tool_slots:
            if has_to_wait:
                await self._flush()
            yield

    # What is done in another way on Temporal.

    def now(self) -> float:
        return time.time()

    def dispatch(self, call: Call[T], key: Key) -> Awaitable[T]:
        """Make a call. On Temporal it raises `WorkerLost` if the machine that was making an approved one has died."""

        def left_running(thread: Future[Any]) -> None:
            self.journal.unfinished[key.name] = Unfinished(call, thread)

        overdue = self._overdue.setdefault(call.path, {})
        copy = functools.partial(self.journal.copy_for, call.path)
        return call.execute(
            Resources(self.client, self._tool_slot(), self.emitter(call.path), overdue, copy, left_running)
        )

    async def recall(self, call: Call[Any], key: Key) -> Any:
        """The recorded outcome, or `MISSING`."""
        outcome = self.journal.replay(key, call)
        unfinished = self.journal.unfinished.get(key.name)
        if outcome is not MISSING or not unfinished:
            return outcome
        if not unfinished.thread.done():
            self.emit(events.Notice, call.path, "A call of the interrupted run is still at work, and is waited for.")
            await _sync.wait_for(unfinished.thread)
        outcome = unfinished.outcome()
        return outcome if outcome is MISSING else self.journal.record(key, call, outcome)

    async def ask(self, question: Question) -> Any:
        """A person's answer, or None if nobody is there."""
        return await self.options.ask(question) if self.options.ask else None

    async def earlier_messages(self, scope: Scope) -> list[Message]:
        """All that an agent has seen of the session's earlier turns, whole."""
        name = name_in_session(scope.path)
        if self.options.read_session and not scope.group.depth:
            return await self.options.read_session(name)
        return [] if scope.group.depth else scope.group.recallable.get(name, [])

    async def read_as(self, output: OutputType, text: str) -> Any:
        """The user's validators may be slow, so they run on a thread, where they hold up nobody."""
        return await _sync.call(output.read, text) if output.may_block else output.read(text)

    async def run_map(self, scope: Scope, items: MapItems) -> list[Any]:
        return await run_items(scope, items)

    # Events.

    def emit(self, kind: type[Event], path: NodePath, *fields: Any) -> None:
        node = path[-1] if path else None
        if isinstance(node, int):
            node = address(path)[-1]
        self.options.emit(kind(self.options.run_id, node, self.now(), path, *fields))

    def emitter(self, path: NodePath) -> Emit:
        return lambda kind, *fields: self.emit(kind, path, *fields)

    def start(self, path: NodePath) -> None:
        self.totals[path] = NodeTotals(self.now())
        self.emit(events.NodeStarted, path)

    def finish(self, path: NodePath, status: Status, output: Any = None, error: str = "") -> None:
        self.journal.close_node(path)
        self._timed_out.pop(path, None)
        for attempt in self._overdue.pop(path, {}).values():
            attempt.cancel()
        totals = self.totals.pop(path, None)
        if totals is None:  # it never started
            self.emit(events.NodeFinished, path, status, output, error)
            return
        seconds, reused = self.now() - totals.started, bool(totals.reused) and status == "done"
        self.emit(events.NodeFinished, path, status, output, error, seconds, totals.usage, reused, totals.cut_short)

    def count(self, path: NodePath, usage: Usage, reused: bool) -> None:
        """Count a call for its node, each group around that, and the run."""
        for depth in range(len(path) + 1):
            if totals := self.totals.get(path[:depth]):
                totals.reused = reused and totals.reused is not False
                if usage is not ZERO_USAGE:
                    totals.usage += usage


def _meant_for(question: Question, answer: Any) -> Any:
    if question.approval and changes_in(answer) is not None and answer["question"] != question.id:
        raise ConfigError(f"That edit was made of another question. Answer this one: {question.text}")
    return answer
