"""Starting a run: from a script, a notebook or async code, to its end or as a stream of events."""

from __future__ import annotations

import asyncio
import functools
import inspect
import logging
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Iterable, Mapping
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from microcrew import bridge, views
from microcrew.engine.node import Node
from microcrew.engine.plan import Plan, check_inputs
from microcrew.engine.scope import Section, Setting
from microcrew.engine.wiring import open_groups
from microcrew.models.client import Models
from microcrew.records.calls import Budget, Question
from microcrew.records.codec import adapter, as_text, jsonable
from microcrew.records.errors import ConfigError, GraphError, RunError, StoreError, require
from microcrew.records.events import Event, RunFinished
from microcrew.records.messages import Message
from microcrew.result import Result
from microcrew.runtime.journal import Journal, Recorded
from microcrew.runtime.local import LocalRuntime
from microcrew.runtime.session import Opening, as_messages, shortened

if TYPE_CHECKING:
    from microcrew.stores import Store, StoredRun

Inputs = Mapping[str, Any] | str | None
Listener = Callable[[Event], Any]
Person = Callable[[Question], Awaitable[Any]]


class Sessions:
    """Where the turns of conversations are kept when there is no store."""

    @functools.cached_property
    def store(self) -> Store:
        from microcrew.stores import Store

        return Store(None)


@dataclass
class Run:
    """One run, from what was asked for to its result. `Crew.run` explains the arguments."""

    plan: Plan
    inputs: Inputs = None
    run_id: str | None = None
    resume: Result | None = None
    rerun: Iterable[str] = ()
    answers: Mapping[str, Any] | None = None
    session: str | None = None
    engine: str | None = None
    max_concurrency: int = 32
    budget: Budget | None = None
    store: Store | str | os.PathLike[str] | None = None
    sessions: Sessions = field(default_factory=Sessions)
    handed: tuple[Section, ...] = ()  # the hand-overs of an agent that runs by hand
    turns: tuple[Message, ...] | None = None  # a history that the caller keeps, in place of the session's
    verbose: bool = False
    on_event: Listener | None = None
    on_question: Callable[[Question], Any] | None = None
    on_result: Callable[[Result, dict[Node, tuple[Section, ...]]], None] | None = None  # also gets the hand-overs

    # The four ways to run. Each brings events and questions to the caller's own thread or loop.

    def run(self) -> Result:
        with closing(self.stream(deltas=False)) as events:
            (end,) = events
        return _unless_failed(end)

    async def arun(self, deltas: bool = False) -> Result:
        return _unless_failed(await self._drive(self._listener(), self._ask_here, deltas))

    def stream(self, deltas: bool = True) -> Generator[Event, None, None]:
        """With `deltas` off, nothing is yielded but the last event."""
        tell = self._listener()

        async def work(post: Callable[[Any], None]) -> None:
            async def ask(question: Question) -> Any:
                return await bridge.on_thread(post, lambda: (self.on_question or views.ask)(question))

            end = await self._drive(post if tell or deltas else None, ask, deltas)
            if not (tell or deltas):
                post(end)

        def handle(item: Any) -> None:
            if not isinstance(item, Event):
                item()
            elif tell:
                tell(item)

        with closing(bridge.relay(work, leftover=handle)) as posted:
            for item in posted:
                handle(item)
                if isinstance(item, Event if deltas else RunFinished):
                    yield item

    async def astream(self) -> AsyncGenerator[Event, None]:
        tell = self._listener()
        mail: asyncio.Queue[Event | None] = asyncio.Queue()

        def post(event: Event) -> None:
            if tell:
                tell(event)
            mail.put_nowait(event)

        work = asyncio.create_task(self._drive(post, self._ask_here, deltas=True))
        work.add_done_callback(lambda _: mail.put_nowait(None))
        try:
            while event := await mail.get():
                yield event
            await work
        finally:
            if work.cancel():
                await asyncio.wait([work])

    def _listener(self) -> Listener | None:
        listeners = [listener for listener in (self.verbose and views.watcher(), self.on_event) if listener]

        def tell(event: Event) -> None:
            for listener in listeners:
                try:
                    if inspect.iscoroutine(told := listener(event)):
                        bridge.spawn(told)
                except Exception:
                    logging.getLogger("microcrew").exception("A listener failed on %s; the run goes on.", event.kind)

        return tell if listeners else None

    async def _ask_here(self, question: Question) -> Any:
        if self.on_question:
            return await _awaited(self.on_question(question))
        return await bridge.call(views.ask, question)

    # The run itself.

    async def _drive(self, tell: Listener | None, person: Person, deltas: bool) -> RunFinished:
        with ExitStack() as stack:
            stack.callback(bridge.inside_run.reset, bridge.inside_run.set(True))
            stack.callback(open_groups.reset, open_groups.set(()))  # what a tool builds joins no crew of the caller's
            result, received = await self._conduct(stack, tell, person, deltas)
        if self.on_result:
            self.on_result(result, received)
        end = result._trace.events[-1]
        assert isinstance(end, RunFinished)
        end = replace(end, result=result)
        if tell:
            tell(end)
        if result.status == "cancelled" and (task := asyncio.current_task()) and task.cancelling():
            raise asyncio.CancelledError
        return end

    async def _conduct(
        self, stack: ExitStack, tell: Listener | None, person: Person, deltas: bool
    ) -> tuple[Result, dict[Node, tuple[Section, ...]]]:
        self._check_arguments()
        run_id = self.run_id or (self.resume.run_id if self.resume else os.urandom(6).hex())
        remote = None
        if self.engine is not None:
            require("temporalio", "temporal")
            from microcrew.temporal.caller import RemoteRun

            remote = await RemoteRun.find(self.engine, self.plan, run_id)
        store, stored = self._open_store(stack, run_id)
        opening = self._opening(store, stored, remote.opening if remote else None)
        plans = check_inputs(self.plan, opening.inputs)
        rerun = _names_to_rerun(self.rerun, plans)
        journal = Journal(self.resume._recorded.copy() if self.resume else Recorded(), stored, rerun)
        runtime = LocalRuntime(run_id, journal, self.budget, self.answers)
        runtime.models, runtime.person = Models(deltas), person
        if not remote:
            runtime.models.check(plan.llm for plan in plans if plan.node._uses_model)
        if stored:
            stored.begin(self._own_name, opening.session, _dump_opening(opening))
            runtime.listeners.append(stored.add_event)
        if tell:
            runtime.listeners.append(tell)

        setting = Setting(opening.inputs, opening.turns, self.handed)
        if remote:
            end = await remote.conduct(runtime, opening, setting, self.max_concurrency, resumed=self.resume is not None)
        else:
            end = await runtime.conduct(self.plan, setting, self.max_concurrency, opening.session)

        try:
            if end.status == "done" and opening.session is not None:
                said = as_text(opening.inputs.get("message", opening.inputs or self.plan.node._purpose()))
                turn = (shortened(said), shortened(as_text(end.output)))
                (store or self.sessions.store).add_turn(self._own_name, opening.session, run_id, *turn)
            if stored:
                stored.end(end)
        except StoreError as error:
            end, runtime.cause = replace(end, status="failed", error=end.error or str(error)), runtime.cause or error
        runtime.trace.add(end)
        return Result(runtime.trace, opening, journal.recorded, runtime.cause), setting.received

    @property
    def _own_name(self) -> str:
        """What runs and turns are stored under. An unnamed crew is called something else once it is inside another."""
        return getattr(self.plan.node, "_name", self.plan.name) or "crew"

    def _check_arguments(self) -> None:
        if not isinstance(self.inputs, Mapping | str | None):
            raise GraphError(f"inputs must be a dict or a string, not {type(self.inputs).__name__}.")
        for name, kind in (("run_id", str), ("session", str), ("answers", Mapping)):
            if not isinstance(value := getattr(self, name), kind | None):
                raise ConfigError(f"{name}= takes a {'str' if kind is str else 'dict'}, not {type(value).__name__}.")
        if not isinstance(self.resume, Result | None):
            raise ConfigError("resume= takes an earlier Result. To go on with a stored run, give its run_id=.")
        if not (isinstance(self.max_concurrency, int) and self.max_concurrency >= 1):
            raise ConfigError(f"max_concurrency={self.max_concurrency!r} would run nothing. Give a number from 1 up.")
        if not isinstance(self.budget, Budget | None):
            raise ConfigError(f"budget= takes a Budget, such as Budget(tokens=10_000), not {self.budget!r}.")
        if not self.plan.members:
            raise GraphError(f"The crew {self.plan.name!r} is empty. Make its agents inside its `with` block.")

    def _open_store(self, stack: ExitStack, run_id: str) -> tuple[Store | None, StoredRun | None]:
        if self.store is None:
            return None, None
        from microcrew.stores import Store, StoredRun

        store = self.store if isinstance(self.store, Store) else stack.enter_context(Store(self.store))
        return store, stack.enter_context(closing(StoredRun(store, run_id)))

    def _opening(self, store: Store | None, stored: StoredRun | None, remote: Opening | None) -> Opening:
        """What is not given again is as it was when the run began."""
        opening = Opening()
        if self.resume:
            opening = self.resume._opening
        elif remote:
            opening = remote
        elif stored and stored.opening:
            opening = adapter(Opening).validate_python(stored.opening)
        elif self.answers:
            raise ConfigError("answers= continues a paused run. Give resume=result, or the run_id of a stored run.")
        if self.inputs is not None:
            inputs = {"message": self.inputs} if isinstance(self.inputs, str) else dict(self.inputs)
            opening = replace(opening, inputs=inputs)
        if self.session is not None and self.session != opening.session:
            turns = (store or self.sessions.store).turns(self._own_name, self.session)
            opening = replace(opening, session=self.session, turns=as_messages(turns))
        return opening if self.turns is None else replace(opening, turns=self.turns)


def _dump_opening(opening: Opening) -> Any:
    for name, value in opening.inputs.items():
        try:
            adapter(object).dump_python(value, mode="json")
        except ValueError as error:
            raise GraphError(f"The input {name!r} can't be stored as JSON ({error}). Pass plain data.") from error
    return jsonable(vars(opening))


def _names_to_rerun(rerun: Iterable[str], plans: list[Plan]) -> list[str]:
    names = [getattr(name, "name", name) for name in ([rerun] if isinstance(rerun, str | Node) else rerun)]
    for name in names:
        if not any(plan.name == name for plan in plans):
            raise GraphError(f"rerun= names {name!r}, which is no node of this crew. Check its spelling.")
    return names


async def _awaited(value: Any) -> Any:
    return await value if inspect.isawaitable(value) else value


def _unless_failed(end: Event) -> Result:
    assert isinstance(end, RunFinished)
    result: Result = end.result
    if result.status == "failed":
        raise RunError(result.error, result) from result._cause
    return result
