"""One run, top to bottom: from the caller's thread, through the store and the core, to the `Result`."""

from __future__ import annotations

import asyncio
import functools
import inspect
import itertools
import logging
import os
import pkgutil
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from microcrew import _sync
from microcrew._core import prompts
from microcrew._core.context import KEY_FORMAT, Ask, Ending, RunContext, RunOptions, RunStart
from microcrew._core.graph import Node, Plan, check_inputs, open_groups
from microcrew._core.journal import Journal
from microcrew._core.scheduler import GroupState, Section
from microcrew._core.trace import Trace
from microcrew._messages import Budget, Message, NodePath, Question, name_in_session
from microcrew._models.client import ModelClient, refuse_batches, uses_batches
from microcrew._values import secrets_in, with_attachments
from microcrew.errors import ConfigError, GraphError, RunError, StoreError
from microcrew.events import Event, RunFinished, RunStarted
from microcrew.result import Result

if TYPE_CHECKING:
    from microcrew._core.history import Turn
    from microcrew._stores import Store
    from microcrew._stores.migrations import OlderRun
    from microcrew._stores.writer import StoreWriter
    from microcrew._tables.table import Table
    from microcrew.temporal.engine import TemporalEngine

Inputs = Mapping[str, Any] | str | None
History = Sequence[Mapping[str, Any]] | None
Listener = Callable[[Event], Any]
HandOvers = dict[Node, tuple[Section, ...]]

RECALLABLE_ON_TEMPORAL = 300_000  # Characters. A payload holds 2 MB.


class Sessions:
    """Where the turns of conversations are kept when there is no store."""

    @functools.cached_property
    def store(self) -> Store:
        from microcrew._stores import Store

        return Store(None)


class RunsTables:
    """What a crew and an agent have in common: each can be run once for every row of a table."""

    def each(
        self,
        rows: Any,
        inputs: Inputs = None,
        *,
        key: str | Sequence[str] | None = None,
        limit: int | None = None,
        tolerate: float = 0,
        **options: Any,
    ) -> Table:
        """Run once for each row, with the row's cells as the inputs. The `Table` has every row, however the run ends.

        Args:
            rows: A list of dicts, a pandas or polars frame, or the path of a CSV, JSON Lines or Excel file.
            inputs: Those that every row gets.
            key: The column or columns that identify a row. Correcting another cell then redoes only what it changes.
            limit: Run only the first so many rows, and estimate what the others would cost.
            tolerate: How many rows may fail in a table that is `done`: an `int` is a count, and a `float` a share.
            **options: The other arguments of `Crew.run`. `resume=` takes an earlier `Table`.
        """
        table: Table = _table_run(self, rows, inputs, key=key, limit=limit, tolerate=tolerate, **options).run()
        return table

    async def aeach(self, rows: Any, inputs: Inputs = None, **options: Any) -> Table:
        """`each`, on the caller's event loop."""
        table: Table = await _table_run(self, rows, inputs, **options).arun()
        return table


def _table_run(*arguments: Any, **options: Any) -> Any:
    table_run = pkgutil.resolve_name("microcrew._tables.each:TableRun")  # Importing it here would make a circle.
    return table_run(*arguments, **options)


@dataclass(kw_only=True)
class Run(RunOptions):
    """A run and its options, which `Crew` and `Crew.run` explain. Any may be changed until the run starts."""

    crew_name: str  # Its runs and turns are stored under this.
    inputs: Inputs = None
    resume: Result | None = None  # A run's id is taken too, and becomes `run_id`.
    rerun: Iterable[str] = ()
    session: str | None = None
    engine: str | None = None
    store: Store | str | os.PathLike[str] | None = field(default=None, repr=False)  # An address has a password.
    store_is_spare: bool = False  # Nobody asked for the store, so a value that it can't keep fails no step.
    sessions: Sessions = field(default_factory=Sessions)
    handed: tuple[Section, ...] = ()  # What its dependencies gave an agent that is run alone.
    history: History = None  # One that the caller keeps, in place of the session's.
    verbose: bool = False
    on_event: Listener | None = None
    on_question: Callable[[Question], Any] | None = None
    on_result: Callable[[Result, HandOvers], None] | None = None
    must_be_stored: bool = field(default=False, init=False)
    result: Result | None = field(default=None, init=False)  # Set once it has ended, also by a failure or a cancel.

    # The four ways to run. All come to `_run_on_loop`.

    def run(self) -> Result:
        with self._short_traceback(), closing(self.stream(deltas=False)) as events:
            (end,) = events
            return _unless_failed(end)

    async def arun(self, deltas: bool = False) -> Result:
        with self._short_traceback():
            return _unless_failed(await self._run_on_loop(self._listener(), self._ask_on_this_loop, deltas))

    def stream(self, deltas: bool = True) -> Generator[Event, None, None]:
        """Run on the background loop, and bring events and questions back to this thread.

        With `deltas` off, nothing is yielded but the last event.
        """
        listener = self._listener()

        async def work(post: Callable[[Any], None]) -> None:
            async def ask(question: Question) -> Any:
                asking = _sync.start(lambda: self._ask(question), send=post)
                try:
                    return await _sync.awaited(await _sync.result_of(asking))
                finally:
                    asking.cancel()  # If the run ends before its turn has come, it is not asked.

            if listener or deltas:
                await self._run_on_loop(post, ask, deltas)
            else:
                post(await self._run_on_loop(None, ask, deltas))

        def handle(item: Event | _sync.Job) -> None:
            if not isinstance(item, Event):
                item()
            elif listener:
                listener(item)

        with closing(_sync.relay(work, leftover=handle)) as posted:
            for item in posted:
                handle(item)
                if isinstance(item, Event if deltas else RunFinished):
                    yield item

    async def astream(self) -> AsyncGenerator[Event, None]:
        listener = self._listener()
        events: asyncio.Queue[Event | None] = asyncio.Queue()

        def post(event: Event) -> None:
            if listener:
                listener(event)
            events.put_nowait(event)

        work = asyncio.create_task(self._run_on_loop(post, self._ask_on_this_loop, deltas=True))
        work.add_done_callback(lambda _: events.put_nowait(None))
        try:
            while event := await events.get():
                yield event
            await work
        finally:
            if work.cancel():
                await asyncio.wait([work])

    # The run itself.

    async def _run_on_loop(self, listener: Listener | None, ask: Ask, deltas: bool) -> RunFinished:
        self._check_arguments()
        self.ask, self.deltas = ask, deltas
        self.run_id = self.run_id or self._choose_id()
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        async with AsyncExitStack() as stack:
            stack.callback(_sync.inside_run.reset, _sync.inside_run.set(True))
            stack.callback(open_groups.reset, open_groups.set(()))  # What a tool builds joins no crew of the caller's.
            temporal = await self._open_engine()
            writer = await self._open_store(stack)
            end = await self._run_to_result(temporal, writer, listener)
        if listener:
            listener(end)
        if task and task.cancelling() > cancels:
            raise asyncio.CancelledError
        return end

    async def _run_to_result(
        self, temporal: TemporalEngine | None, writer: StoreWriter | None, listener: Listener | None
    ) -> RunFinished:
        start = await self._read_start(temporal, writer)
        plans = check_inputs(self.plan, start.inputs)
        self.start = start = self._with_reruns(self._with_deps(start, plans), plans)
        self.group = GroupState(start.inputs, start.turns, self.handed, histories=start.histories)
        self.read_session = functools.partial(self._read_session, writer) if start.last_turn else None
        self.trace = Trace()
        self.emit = _to_all([self.trace.add, writer.add_event if writer else None, listener])
        journal = self._open_journal(writer)

        outer = _sync.current_call.get(None)  # The tool or step that has started this run, if any.
        engine: TemporalEngine | RunContext
        llms = [plan.llm for plan in plans if plan.node.uses_model]
        if temporal:
            refuse_batches(llms, "on Temporal")
            temporal.check(self, is_resumed=self.resume is not None)
            engine = temporal
            await self._send_session_along()
        else:
            kind = self._context_for(llms, writer)
            engine = context = kind(self, journal, ModelClient(self.deltas), outer.spending if outer else None)
            journal.functions.add_all(plans)
            context.client.check(llms, priced=context.spending.counts_dollars)
        if writer:
            await writer.use(lambda: writer.run.begin(self.crew_name, start.session, start.as_json()))

        end, cause = await engine.run()

        journal.close()
        if outer:
            outer.usages.append(end.usage)
        if self.trace.failed_items:
            end = replace(end, failures=tuple(self.trace.failed_items))
        end, cause = await self._save(Ending(end, cause), writer)
        self.trace.add(end)
        self.result = Result(self.trace, self.crew_name, start, journal, cause)
        if writer:
            self.result._usage_in_all = writer.run._usage
        elif self.resume:
            self.result._usage_in_all += self.resume._usage_in_all
        if self.on_result:
            self.on_result(self.result, self.group.received)
        return replace(end, result=self.result)

    async def _save(self, ending: Ending, writer: StoreWriter | None) -> Ending:
        """Store how the run ended, and its session's turn."""
        end, session, turn = ending.event, self.start.session, None
        if session is not None:
            turn = self._turn_of(end.run_id, self.start.inputs, itertools.chain(self.trace.events, [end]))
        try:
            if writer:
                await writer.end(end, turn)
            elif turn and session is not None:
                self.sessions.store.add_turn(self.crew_name, session, turn)
        except StoreError as error:
            return Ending(replace(end, status="failed", error=end.error or str(error)), ending.cause or error)
        return ending

    # The session.

    def _turn_of(self, run_id: str, inputs: Mapping[str, Any], past: Iterable[Event]) -> Turn:
        """Later prompts hold what the user said, so that has no input which only a tool or a step was given."""
        from microcrew._core.history import turn_of

        names = [name for plan in self.plan.walk() for name in plan.node.placeholders()]
        mentioned = {}
        for name in names:
            with suppress(GraphError, KeyError):  # It is a map's item, or an input that this run lacks.
                mentioned[name] = prompts.value_at(name, inputs)
        said = inputs.get("message", mentioned or self.plan.node.tool_description())
        return turn_of(run_id, said, past, dict(conversing(self.plan)))

    async def _with_session(self, start: RunStart, session: str, writer: StoreWriter | None) -> RunStart:
        from microcrew._core.history import histories

        def read(store: Store) -> RunStart:
            for run_id in store.interrupted(self.crew_name, session):  # Its process died before it could add its turn.
                past = store.events(run_id)
                if past and isinstance(past[0], RunStarted) and run_id != self.run_id:
                    store.add_turn(
                        self.crew_name, session, self._turn_of(run_id, with_attachments(past[0].inputs), past)
                    )
            newest_first = store.latest_turns(self.crew_name, session)
            if (last := next(newest_first, None)) is None:
                return replace(start, session=session, turns=(), histories={}, last_turn="")
            turns, own = histories(itertools.chain([last], newest_first), dict(conversing(self.plan)))
            return replace(start, session=session, turns=turns, histories=own, last_turn=last.run_id)

        return await writer.use(lambda: read(writer.store)) if writer else read(self.sessions.store)

    async def _read_session(self, writer: StoreWriter | None, agent: str) -> list[Message]:
        """Only the turns before this run count, so that a resume finds what the run found."""
        from microcrew._core.history import all_messages

        def read(store: Store) -> list[Message]:
            turns = store.turns(self.crew_name, self.start.session or "")
            ids = [turn.run_id for turn in turns]
            count = ids.index(self.start.last_turn) + 1 if self.start.last_turn in ids else len(ids)
            return list(all_messages(turns[:count], agent))

        return await writer.use(lambda: read(writer.store)) if writer else read(self.sessions.store)

    async def _send_session_along(self) -> None:
        """Workers have no store, so they are sent the newest part of what each agent may recall."""
        for name in self.start.histories if self.read_session else ():
            assert self.read_session
            messages = await self.read_session(name)
            sizes = itertools.accumulate(len(message.content) for message in reversed(messages))
            count = sum(total <= RECALLABLE_ON_TEMPORAL / len(self.start.histories) for total in sizes)
            self.group.recallable[name] = [replace(one, attachments=()) for one in messages[len(messages) - count :]]

    # Before it starts.

    def _check_arguments(self) -> None:
        if not isinstance(self.inputs, Mapping | str | None):
            raise GraphError(f"inputs must be a dict or a string, not {type(self.inputs).__name__}.")
        for name, kind, called in (("run_id", str, "str"), ("session", str, "str"), ("answers", Mapping, "dict")):
            value = getattr(self, name)
            if not isinstance(value, kind | None):
                raise ConfigError(f"{name}= takes a {called}, not {type(value).__name__}.")
        if isinstance(self.resume, str):
            self.run_id, self.resume, self.must_be_stored = self.resume, None, True
        if not isinstance(self.resume, Result | None):
            raise ConfigError("resume= takes an earlier Result. To go on with a stored run, give its run_id=.")
        if not (isinstance(self.max_concurrency, int) and self.max_concurrency >= 1):
            raise ConfigError(f"max_concurrency={self.max_concurrency!r} would run nothing. Give a number from 1 up.")
        if not isinstance(self.budget, Budget):
            raise ConfigError(f"budget= takes a Budget, such as Budget(tokens=10_000), not {self.budget!r}.")
        if not self.plan.members:
            raise GraphError(f"The crew {self.plan.name!r} is empty. Make its agents inside its `with` block.")

    def _choose_id(self) -> str:
        """A run that is resumed by another crew, or in another session, is a new run with the old one's calls."""
        earlier = self.resume
        if earlier and earlier._crew_name == self.crew_name and self.session in (None, earlier._start.session):
            return earlier.run_id
        return os.urandom(6).hex()

    async def _open_engine(self) -> TemporalEngine | None:
        if self.engine is None:
            return None
        if str(self.engine).strip().partition("://")[0] != "temporal":
            raise ConfigError('engine= takes "temporal://host:port". Leave it out to run in this process.')
        open_engine = pkgutil.resolve_name("microcrew.temporal:open_engine")  # Importing it here would make a circle.
        engine: TemporalEngine = await open_engine(self.engine, self.plan, self.run_id)
        return engine

    async def _open_store(self, stack: AsyncExitStack) -> StoreWriter | None:
        if self.store is None:
            return None
        from microcrew._stores.writer import StoreWriter

        writer = StoreWriter(self.store, self.run_id)
        stack.push_async_callback(writer.close)
        await writer.open()
        if writer.run.crew not in (None, self.crew_name):
            raise ConfigError(f"The run {self.run_id!r} belongs to the crew {writer.run.crew!r}. Give another run_id.")
        return writer

    def _context_for(self, llms: list[Any], writer: StoreWriter | None) -> type[RunContext]:
        if self.deltas:
            refuse_batches(llms, "in a stream")
        if not (uses_batches(llms) or (writer and any(key.startswith("batch") for key in writer.outcomes))):
            return RunContext
        if not writer:
            raise ConfigError('A batch can outlast its process, so it needs a store. Add store="runs.db", or --store.')
        from microcrew._core.waves import BatchContext

        return BatchContext

    def _open_journal(self, writer: StoreWriter | None) -> Journal:
        earlier = self.resume._journal if self.resume else None
        journal = Journal(earlier, writer, self.start.reruns, self._older_run(writer))
        journal.objects.begin(self.start.inputs, is_stored=bool(writer), has_rerun=bool(self.rerun))
        journal.store_is_spare = self.store_is_spare
        if writer:
            journal.unfinished |= writer.unfinished
            writer.unfinished = journal.unfinished
        return journal

    def _older_run(self, writer: StoreWriter | None) -> OlderRun | None:
        if self.start.key_format == KEY_FORMAT:
            return None
        from microcrew._stores.migrations import OlderRun

        opening = writer.run.opening if writer else None
        return OlderRun(self.start.key_format, opening["inputs"] if opening else {})

    async def _read_start(self, temporal: TemporalEngine | None, writer: StoreWriter | None) -> RunStart:
        """What is not given again is as it was when the run began."""
        given = {"message": self.inputs} if isinstance(self.inputs, str) else self.inputs
        kept = temporal.earlier_start if temporal else None
        if not kept and writer and writer.run.opening:
            from microcrew._stores.migrations import read_opening

            kept = read_opening(writer.run.opening, is_needed=given is None and not self.resume)
        if self.must_be_stored and not kept:
            raise ConfigError(
                f"Nothing is kept of the run {self.run_id!r}. Start again with its inputs, as in run({{...}}). "
                "Only a run with a store= outlasts its process, and can be resumed by its run_id."
            )
        is_plain = not (kept or self.resume or self.answers) and self.session is None and self.history is None
        if is_plain:
            return RunStart(dict(given or {}), salt=_new_salt())
        if self.answers and not (kept or self.resume):
            raise ConfigError("answers= continues a paused run. Give resume=result, or the run_id of a stored run.")
        start = self.resume._start if self.resume else kept or RunStart(salt=_new_salt())
        session = start.session if self.session is None else self.session
        if kept:
            if session != kept.session:
                raise ConfigError(f"The run {self.run_id!r} belongs to another session. Give another run_id.")
            start = replace(start, key_format=kept.key_format, salt=kept.salt, reruns=kept.reruns | start.reruns)
        start = replace(start, inputs=self._merged(start.inputs, given, from_store=not self.resume))
        if session is not None and session != start.session:
            start = await self._with_session(start, session, writer)
        if self.history is not None:
            from microcrew._core.history import from_chat

            start = replace(start, turns=from_chat(self.history), histories={}, last_turn="")
        return start

    def _merged(self, earlier: dict[str, Any], given: Mapping[str, Any] | None, from_store: bool) -> dict[str, Any]:
        """New inputs take the place of the earlier ones, unless they only renew secrets, which no store keeps."""
        secret = {name for name, value in earlier.items() if secrets_in(value)}
        if given is not None and not (given and secret.issuperset(given)):
            return dict(given)
        withheld = secret - set(given or ()) if from_store else set()
        if missing := sorted(withheld - set(self.plan.deps)):
            raise GraphError(
                f"The input {missing[0]!r} holds a secret, so it was not stored. "
                f"Give it again, as in run({{{missing[0]!r}: ...}}, run_id=...)."
            )
        return {name: value for name, value in earlier.items() if name not in withheld} | dict(given or {})

    def _with_deps(self, start: RunStart, plans: list[Plan]) -> RunStart:
        """A parameter with a default would otherwise go without its dependency on a resume, and nobody would know."""
        for plan in plans if start.deps else ():
            for name in plan.node.parameters():
                if name in start.deps and name not in plan.deps and name not in start.inputs:
                    raise GraphError(f"This run had {name!r} among its deps, which are never kept. Give it again.")
        return replace(start, deps=tuple(self.plan.deps)) if self.plan.deps or start.deps else start

    def _with_reruns(self, start: RunStart, plans: list[Plan]) -> RunStart:
        """A rerun gives a node's calls new keys, for good. One that has paused goes on when it is answered."""
        given = [self.rerun] if isinstance(self.rerun, str | Node) else self.rerun
        names = tuple(getattr(name, "name", name) for name in given)
        if not (names or start.rerunning):
            return start
        for name in names:
            if not any(plan.name == name for plan in plans):
                raise GraphError(f"rerun= names {name!r}, which is no node of this crew. Check its spelling.")
        anew = [name for name in names if not (self.answers and name in start.rerunning)]
        reruns = start.reruns | {name: os.urandom(6).hex() for name in anew}
        return replace(start, reruns=reruns, rerunning=names or (start.rerunning if self.answers else ()))

    # Listeners and people.

    def _listener(self) -> Listener | None:
        listeners = [self.on_event] if self.on_event else []
        if self.verbose:
            from microcrew.views import watcher

            listeners.insert(0, watcher())

        def to_each(event: Event) -> None:
            for listener in listeners:
                try:
                    if inspect.iscoroutine(value := listener(event)):
                        _sync.spawn(value)
                except Exception:
                    logging.getLogger("microcrew").exception("A listener failed on %s; the run goes on.", event.kind)

        return to_each if listeners else None

    def _ask(self, question: Question) -> Any:
        from microcrew.views import ask

        return (self.on_question or ask)(question)

    async def _ask_on_this_loop(self, question: Question) -> Any:
        from microcrew.views import aask

        return await _sync.awaited((self.on_question or aask)(question))

    @contextmanager
    def _short_traceback(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            from microcrew.views import shorten_traceback

            shorten_traceback(error, self.result)
            raise


def conversing(plan: Plan, within: NodePath = (), is_mapped: bool = False) -> Iterator[tuple[str, bool]]:
    """The nodes that are shown a session, and whether each keeps its tool calls. A map's items would mix theirs."""
    for member in plan.members.values():
        path = (*within, member.name)
        if member.node.kind in ("agent", "remote"):
            yield name_in_session(path), not is_mapped
        yield from conversing(member, path, is_mapped or member.node.kind == "map")


def _to_all(given: list[Listener | None]) -> Listener:
    listeners = [listener for listener in given if listener]

    def emit(event: Event) -> None:
        for listener in listeners:
            listener(event)

    return emit if len(listeners) > 1 else listeners[0]


def _new_salt() -> str:
    """A run inside a tool derives its salt from that tool's call, so its own calls keep their ids on a retry."""
    outer = _sync.current_call.get(None)
    return f"{outer.id}/{next(outer.runs)}" if outer else os.urandom(16).hex()


def _unless_failed(end: Event) -> Result:
    assert isinstance(end, RunFinished)
    result: Result = end.result
    if result.status == "failed":
        raise RunError(result.error, result) from result._cause
    return result
