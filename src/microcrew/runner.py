"""`Run`: one run, from what was asked for to its result."""

from __future__ import annotations

import asyncio
import functools
import os
import pkgutil
from collections.abc import AsyncGenerator, Callable, Generator, Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from microcrew import bridge, delivery, views
from microcrew.delivery import Listener
from microcrew.engine.scope import Environment, Section
from microcrew.graph.edges import open_groups
from microcrew.graph.node import Node
from microcrew.graph.plan import Plan, check_inputs
from microcrew.records.calls import Budget
from microcrew.records.codec import as_text
from microcrew.records.errors import ConfigError, GraphError, RunError, StoreError
from microcrew.records.events import Event, RunFinished
from microcrew.records.messages import Message
from microcrew.result import Result
from microcrew.runtime.engine import Ending, Engine, Order, Person
from microcrew.runtime.inputs import RunInputs, as_messages, shortened
from microcrew.runtime.journal import Recorded
from microcrew.runtime.local import LocalEngine
from microcrew.runtime.trace import Trace

if TYPE_CHECKING:
    from microcrew.stores import Store
    from microcrew.stores.recorder import Recorder

Inputs = Mapping[str, Any] | str | None
HandOvers = dict[Node, tuple[Section, ...]]

# By the scheme of `engine=`: the function that opens one for a run. They build on this file, so they go by name.
ENGINES = {"temporal": "microcrew.temporal:open_engine"}


class Sessions:
    """Where the turns of conversations are kept when there is no store."""

    @functools.cached_property
    def store(self) -> Store:
        from microcrew.stores import Store

        return Store(None)


@dataclass
class Run:
    """`Crew` and `Crew.run` explain the settings. Any may be changed until the run starts."""

    plan: Plan
    crew_name: str  # what its runs and turns are stored under
    inputs: Inputs = None
    run_id: str | None = None
    resume: Result | None = None
    rerun: Iterable[str] = ()
    answers: Mapping[str, Any] | None = None
    session: str | None = None
    engine: str | None = None
    max_concurrency: int = 32
    budget: Budget | None = None
    store: Store | str | os.PathLike[str] | None = field(default=None, repr=False)  # an address has a password
    sessions: Sessions = field(default_factory=Sessions)
    handed: tuple[Section, ...] = ()  # the hand-overs of an agent that runs by hand
    turns: tuple[Message, ...] | None = None  # a history that the caller keeps, in place of the session's
    verbose: bool = False
    on_event: Listener | None = None
    on_question: delivery.OnQuestion = None
    on_result: Callable[[Result, HandOvers], None] | None = None
    result: Result | None = field(default=None, init=False)  # once it has ended, also by a failure or a cancel

    # The four ways to run.

    def run(self) -> Result:
        with self._explained(), closing(self.stream(deltas=False)) as events:
            (end,) = events
            return _unless_failed(end)

    async def arun(self, deltas: bool = False) -> Result:
        person = delivery.person_on_this_loop(self.on_question)
        with self._explained():
            return _unless_failed(await self._drive(self._listener(), person, deltas))

    def stream(self, deltas: bool = True) -> Generator[Event, None, None]:
        return delivery.stream(self._drive, self._listener(), self.on_question, deltas)

    def astream(self) -> AsyncGenerator[Event, None]:
        return delivery.astream(self._drive, self._listener(), self.on_question)

    def _listener(self) -> Listener | None:
        return delivery.listener_for(self.verbose, self.on_event)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            views.shorten_traceback(error, self.result)
            raise

    # The run itself.

    async def _drive(self, tell: Listener | None, person: Person, deltas: bool) -> RunFinished:
        self._check_arguments()
        task = asyncio.current_task()
        cancels = task.cancelling() if task else 0
        async with AsyncExitStack() as stack:
            stack.callback(bridge.inside_run.reset, bridge.inside_run.set(True))
            stack.callback(open_groups.reset, open_groups.set(()))  # what a tool builds joins no crew of the caller's
            run_id = self._choose_id()
            engine = await self._open_engine(run_id)
            recorder = await self._open_store(stack, run_id)
            end = await self._conduct(run_id, engine, recorder, tell, person, deltas)
        if tell:
            tell(end)
        if task and task.cancelling() > cancels:
            raise asyncio.CancelledError
        return end

    async def _conduct(
        self,
        run_id: str,
        engine: Engine,
        recorder: Recorder | None,
        tell: Listener | None,
        person: Person,
        deltas: bool,
    ) -> RunFinished:
        inputs = await self._run_inputs(run_id, engine, recorder)
        plans = check_inputs(self.plan, inputs.inputs)
        recorded = self.resume._recorded.copy() if self.resume else Recorded()
        trace = Trace()
        listeners = [listener for listener in (trace.add, recorder and recorder.add_event, tell) if listener]

        def tell_all(event: Event) -> None:
            for listener in listeners:
                listener(event)

        order = Order(
            run_id,
            self.plan,
            inputs,
            Environment(inputs.inputs, inputs.turns, self.handed),
            self.max_concurrency,
            self.budget or Budget(),
            dict(self.answers or {}),
            _names_to_rerun(self.rerun, plans),
            tell_all,
            resumed=self.resume is not None,
            deltas=deltas,
            recorded=recorded,
            trace=trace,
            keeper=recorder,
            person=person,
        )
        engine.check(order, plans)
        if recorder:
            recorded.unfinished |= recorder.unfinished
            recorder.unfinished = recorded.unfinished
            await recorder.use(lambda: recorder.run.begin(self.crew_name, inputs.session, inputs.as_json()))

        end, cause = await engine.conduct(order)
        end = replace(end, failures=tuple(trace.failed_items))
        end, cause = await self._keep(Ending(end, cause), inputs, recorder)

        trace.add(end)
        self.result = result = Result(trace, self.crew_name, inputs, recorded, cause)
        if self.on_result:
            self.on_result(result, order.environment.received)
        return replace(end, result=result)

    async def _keep(self, ending: Ending, inputs: RunInputs, recorder: Recorder | None) -> Ending:
        """Store how the run ended, and its session's turn."""
        end, turn = ending.event, None
        if end.status == "done" and inputs.session is not None:
            said = as_text(inputs.inputs.get("message", inputs.inputs or self.plan.node.tool_description()))
            turn = (self.crew_name, inputs.session, end.run_id, shortened(said), shortened(as_text(end.output)))
        try:
            if recorder:
                await recorder.end(end, turn)
            elif turn:
                self.sessions.store.add_turn(*turn)
        except StoreError as error:
            return Ending(replace(end, status="failed", error=end.error or str(error)), ending.cause or error)
        return ending

    # Before it starts.

    def _check_arguments(self) -> None:
        if not isinstance(self.inputs, Mapping | str | None):
            raise GraphError(f"inputs must be a dict or a string, not {type(self.inputs).__name__}.")
        for name, kind, called in (("run_id", str, "str"), ("session", str, "str"), ("answers", Mapping, "dict")):
            value = getattr(self, name)
            if not isinstance(value, kind | None):
                raise ConfigError(f"{name}= takes a {called}, not {type(value).__name__}.")
        if not isinstance(self.resume, Result | None):
            raise ConfigError("resume= takes an earlier Result. To go on with a stored run, give its run_id=.")
        if not (isinstance(self.max_concurrency, int) and self.max_concurrency >= 1):
            raise ConfigError(f"max_concurrency={self.max_concurrency!r} would run nothing. Give a number from 1 up.")
        if not isinstance(self.budget, Budget | None):
            raise ConfigError(f"budget= takes a Budget, such as Budget(tokens=10_000), not {self.budget!r}.")
        if not self.plan.members:
            raise GraphError(f"The crew {self.plan.name!r} is empty. Make its agents inside its `with` block.")

    def _choose_id(self) -> str:
        """A run that is resumed by another crew, or in another session, is a new run with the old one's calls."""
        if self.run_id:
            return self.run_id
        earlier = self.resume
        if earlier and earlier._crew_name == self.crew_name and self.session in (None, earlier._inputs.session):
            return earlier.run_id
        return os.urandom(6).hex()

    async def _open_engine(self, run_id: str) -> Engine:
        if self.engine is None:
            return LocalEngine()
        scheme = str(self.engine).strip().partition("://")[0]
        if scheme not in ENGINES:
            raise ConfigError('engine= takes "temporal://host:port". Leave it out to run in this process.')
        engine: Engine = await pkgutil.resolve_name(ENGINES[scheme])(self.engine, self.plan, run_id)
        return engine

    async def _open_store(self, stack: AsyncExitStack, run_id: str) -> Recorder | None:
        if self.store is None:
            return None
        from microcrew.stores.recorder import Recorder

        recorder = Recorder(self.store, run_id)
        stack.push_async_callback(recorder.close)
        await recorder.open()
        if recorder.run.crew not in (None, self.crew_name):
            raise ConfigError(f"The run {run_id!r} belongs to the crew {recorder.run.crew!r}. Give another run_id.")
        return recorder

    async def _run_inputs(self, run_id: str, engine: Engine, recorder: Recorder | None) -> RunInputs:
        """What is not given again is as it was when the run began."""
        kept = engine.earlier_inputs
        if not kept and recorder and recorder.run.opening:
            kept = RunInputs.from_json(recorder.run.opening)
        if self.answers and not (kept or self.resume):
            raise ConfigError("answers= continues a paused run. Give resume=result, or the run_id of a stored run.")
        inputs = self.resume._inputs if self.resume else kept or RunInputs()
        session = inputs.session if self.session is None else self.session
        if kept:
            if session != kept.session:
                raise ConfigError(f"The run {run_id!r} belongs to another session. Give another run_id.")
            inputs = replace(inputs, key_format=kept.key_format)
        if self.inputs is not None:
            given = {"message": self.inputs} if isinstance(self.inputs, str) else dict(self.inputs)
            inputs = replace(inputs, inputs=given)
        if session is not None and session != inputs.session:
            if recorder:
                turns = await recorder.use(lambda: recorder.store.turns(self.crew_name, session))
            else:
                turns = self.sessions.store.turns(self.crew_name, session)
            inputs = replace(inputs, session=session, turns=as_messages(turns))
        return inputs if self.turns is None else replace(inputs, turns=self.turns)


def _names_to_rerun(rerun: Iterable[str], plans: list[Plan]) -> list[str]:
    given = [rerun] if isinstance(rerun, str | Node) else rerun
    names = [getattr(name, "name", name) for name in given]
    for name in names:
        if not any(plan.name == name for plan in plans):
            raise GraphError(f"rerun= names {name!r}, which is no node of this crew. Check its spelling.")
    return names


def _unless_failed(end: Event) -> Result:
    assert isinstance(end, RunFinished)
    result: Result = end.result
    if result.status == "failed":
        raise RunError(result.error, result) from result._cause
    return result
