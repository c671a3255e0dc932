"""The outer side of the `perform` seam: replay a call or make it, keep to the budget, and tell the listeners."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from microcrew.engine.calls import MISSING, Call, Emit
from microcrew.engine.scheduler import run_members
from microcrew.engine.scope import Scope, Stopped
from microcrew.models.client import Models
from microcrew.nodes.map import Batch, run_items
from microcrew.records import events
from microcrew.records.calls import Path, Question, address
from microcrew.records.errors import MicrocrewError, StoreError
from microcrew.records.events import Event, RunFinished, Status
from microcrew.records.usage import NOTHING, Usage
from microcrew.runtime.budget import Spent, reached
from microcrew.runtime.engine import Ending, Order
from microcrew.runtime.journal import Journal
from microcrew.runtime.keys import Key
from microcrew.runtime.trace import NodeResult

T = TypeVar("T")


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
        self.journal = Journal(order.recorded, order.keeper, order.rerun, self._identity, self.key_format)
        self.halted: Exception | None = None
        self.cause: Exception | None = None  # the first failure
        self.questions: dict[Question, Path] = {}  # that nobody was there to answer
        self.spent = Spent()
        self.saved = NOTHING  # what the replayed calls cost when they were made
        self.tallies: dict[Path, Tally] = {(): Tally(self.now())}

    # What a subclass supplies.

    def now(self) -> float:
        raise NotImplementedError

    async def make(self, call: Call[T], key: Key) -> T:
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
        self.emit(events.RunStarted, (), order.plan.sketch(), dict(order.inputs.inputs), order.inputs.session)
        self._warn_of_unfilled_placeholders()
        scope = Scope.root(self, order.plan, order.environment, order.max_concurrency)
        status, outputs, error = await self.see_out(run_members(scope, ()))
        output = outputs.final if outputs else None
        questions = self._questions_in_order() if status != "done" else ()
        now, tally = self.now(), self.tallies[()]
        ending = (status, output, error, now - tally.started, tally.usage, questions)
        return Ending(RunFinished(order.run_id, None, now, (), *ending, saved=self.saved), self.cause)

    async def see_out(self, work: Awaitable[T]) -> tuple[Status, T | None, str]:
        """How some work ended, its value, and its error."""
        task = asyncio.ensure_future(work)
        try:
            async with asyncio.timeout(self.order.budget.seconds):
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
        if not reused:
            self._admit(call)
        call.report_start(emit, self._model_name)
        self.count(call.path, NOTHING, reused)
        if reused:
            self.saved += call.usage(outcome)
        else:
            outcome = self.journal.record(key, call, await self._answer_or_make(call, key))
        await self._flush()
        call.report_end(emit, outcome, reused)
        return outcome

    def _admit(self, call: Call[Any]) -> None:
        if call.requests and not self.halted:
            self.halted = self.spent.exhausted(self.order.budget)
            self.spent.requests += call.requests
        if self.halted:
            raise self.halted

    async def _answer_or_make(self, call: Call[T], key: Key) -> T:
        if (text := call.question()) is not None:
            question = Question(key.question_id, text, address(call.path)[-1], call.is_approval)
            outcome = call.after_answer(await self._consult(question, call.path))
            if outcome is not MISSING:
                return outcome
        outcome = await self.make(call, key)
        if call.requests:
            self.count(call.path, call.usage(outcome), reused=False)
            self.spent.count(self.order.budget, call.usage(outcome), call, outcome)
        return outcome

    async def _consult(self, question: Question, path: Path) -> Any:
        answer = self.order.answers.pop(question.id, None)
        if answer is not None:
            return answer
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
        return answer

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
