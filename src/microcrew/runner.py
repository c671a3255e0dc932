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
from microcrew.engine import placeholders
from microcrew.engine.scope import Environment, Section
from microcrew.graph.edges import open_groups
from microcrew.graph.node import Node
from microcrew.graph.plan import Plan, check_inputs
from microcrew.records.calls import Budget
from microcrew.records.errors import ConfigError, GraphError, RunError, StoreError
from microcrew.records.events import Event, RunFinished
from microcrew.records.messages import Message
from microcrew.records.values import as_text, secrets_in
from microcrew.result import Result
from microcrew.runtime.engine import Ending, Engine, Order, Person
from microcrew.runtime.inputs import KEY_FORMAT, RunInputs, as_messages, shortened
from microcrew.runtime.journal import OlderKeys, Recorded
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
        outer = bridge.current_call.get(None)
        inputs = await self._run_inputs(run_id, engine, recorder)
        plans = check_inputs(self.plan, inputs.inputs)
        inputs = self._with_reruns(self._with_deps(inputs, plans), plans)
        recorded = self.resume._recorded.copy() if self.resume else Recorded()
        recorded.objects.begin(inputs.inputs, bool(recorder), bool(self.rerun))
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
            tell_all,
            resumed=self.resume is not None,
            deltas=deltas,
            recorded=recorded,
            trace=trace,
            keeper=recorder,
            person=person,
            older=self._older_keys(inputs, recorder),
            outer=outer,
        )
        engine.check(order, plans)
        if recorder:
            recorded.unfinished |= recorder.unfinished
            recorder.unfinished = recorded.unfinished
            await recorder.use(lambda: recorder.run.begin(self.crew_name, inputs.session, inputs.as_json()))

        end, cause = await engine.conduct(order)
        if outer:
            outer.usages.append(end.usage)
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
            said = as_text(self._said(inputs.inputs))
            turn = (self.crew_name, inputs.session, end.run_id, shortened(said), shortened(as_text(end.output)))
        try:
            if recorder:
                await recorder.end(end, turn)
            elif turn:
                self.sessions.store.add_turn(*turn)
        except StoreError as error:
            return Ending(replace(end, status="failed", error=end.error or str(error)), ending.cause or error)
        return ending

    def _said(self, inputs: Mapping[str, Any]) -> Any:
        """The user's side of a turn. Later prompts hold it, so it has no input that only a tool or a step was given."""
        if "message" in inputs:
            return inputs["message"]
        names = [name for plan in self.plan.walk() for name in plan.node.placeholders()]
        shown = {name: placeholders.follow(name, inputs) for name in names if placeholders.input_of(name) in inputs}
        return shown or self.plan.node.tool_description()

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
        given = {"message": self.inputs} if isinstance(self.inputs, str) else self.inputs
        kept = engine.earlier_inputs
        if not kept and recorder and recorder.run.opening:
            from microcrew.stores.migrations import read_opening

            kept = read_opening(recorder.run.opening, is_needed=given is None and not self.resume)
        if self.answers and not (kept or self.resume):
            raise ConfigError("answers= continues a paused run. Give resume=result, or the run_id of a stored run.")
        inputs = self.resume._inputs if self.resume else kept or RunInputs(salt=_new_salt())
        session = inputs.session if self.session is None else self.session
        if kept:
            if session != kept.session:
                raise ConfigError(f"The run {run_id!r} belongs to another session. Give another run_id.")
            inputs = replace(inputs, key_format=kept.key_format, salt=kept.salt, reruns=kept.reruns | inputs.reruns)
        inputs = replace(inputs, inputs=self._merged(inputs.inputs, given, from_store=not self.resume))
        if session is not None and session != inputs.session:
            if recorder:
                turns = await recorder.use(lambda: recorder.store.turns(self.crew_name, session))
            else:
                turns = self.sessions.store.turns(self.crew_name, session)
            inputs = replace(inputs, session=session, turns=as_messages(turns))
        return inputs if self.turns is None else replace(inputs, turns=self.turns)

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

    def _with_deps(self, inputs: RunInputs, plans: list[Plan]) -> RunInputs:
        """A parameter with a default would otherwise go without its dependency on a resume, and nobody would know."""
        for plan in plans if inputs.deps else ():
            for name in plan.node.parameters():
                if name in inputs.deps and name not in plan.deps and name not in inputs.inputs:
                    raise GraphError(f"This run had {name!r} among its deps, which are never kept. Give it again.")
        return replace(inputs, deps=tuple(self.plan.deps))

    def _with_reruns(self, inputs: RunInputs, plans: list[Plan]) -> RunInputs:
        """A rerun gives a node's calls new keys, for good. One that has paused goes on when it is answered."""
        given = [self.rerun] if isinstance(self.rerun, str | Node) else self.rerun
        names = tuple(getattr(name, "name", name) for name in given)
        for name in names:
            if not any(plan.name == name for plan in plans):
                raise GraphError(f"rerun= names {name!r}, which is no node of this crew. Check its spelling.")
        anew = [name for name in names if not (self.answers and name in inputs.rerunning)]
        reruns = inputs.reruns | {name: os.urandom(6).hex() for name in anew}
        return replace(inputs, reruns=reruns, rerunning=names or (inputs.rerunning if self.answers else ()))

    def _older_keys(self, inputs: RunInputs, recorder: Recorder | None) -> OlderKeys | None:
        if inputs.key_format == KEY_FORMAT:
            return None
        from microcrew.stores.migrations import OlderRun

        opening = recorder.run.opening if recorder else None
        return OlderRun(inputs.key_format, opening["inputs"] if opening else {})


def _new_salt() -> str:
    """That of a run inside a tool follows from the tool's call, so its own calls keep their ids if that is retried."""
    outer = bridge.current_call.get(None)
    return f"{outer.id}/{next(outer.runs)}" if outer else os.urandom(16).hex()


def _unless_failed(end: Event) -> Result:
    assert isinstance(end, RunFinished)
    result: Result = end.result
    if result.status == "failed":
        raise RunError(result.error, result) from result._cause
    return result
