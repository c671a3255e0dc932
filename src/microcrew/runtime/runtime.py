"""The outer side of the `perform` seam: replay a call or execute it, keep to the budget, and tell the listeners."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from microcrew.engine.flow import run_items
from microcrew.engine.plan import Plan
from microcrew.engine.scheduler import run_members
from microcrew.engine.scope import Scope, Setting, Stopped
from microcrew.records import events
from microcrew.records.calls import (
    Ask,
    Budget,
    Call,
    Path,
    Question,
    StepCall,
    ToolUse,
    address,
    approves,
    permission_for,
    refusal,
)
from microcrew.records.codec import as_text
from microcrew.records.errors import BudgetError, MicrocrewError, StoreError
from microcrew.records.events import Event, RunFinished, Status
from microcrew.records.messages import ModelRequest, Reply
from microcrew.records.usage import Usage
from microcrew.runtime.journal import MISSING, Journal
from microcrew.runtime.keys import digest
from microcrew.runtime.trace import Trace

NOTHING = Usage()


@dataclass(slots=True)
class _Tally:
    """What a running node has cost so far. `reused` is None until it has made a call."""

    started: float
    usage: Usage = NOTHING
    reused: bool | None = None


class Runtime:
    """Drives one run. It does no I/O itself: a subclass supplies the clock and executes the calls."""

    def __init__(
        self, run_id: str, journal: Journal, budget: Budget | None, answers: Mapping[str, Any] | None = None
    ) -> None:
        self.run_id, self.journal, self.budget, self.answers = run_id, journal, budget or Budget(), dict(answers or {})
        self.trace = Trace()
        self.listeners: list[Callable[[Event], None]] = [self.trace.add]
        self.halted: Exception | None = None
        self.cause: Exception | None = None  # the first failure
        self.questions: list[Question] = []
        self.requests = self.tokens = 0  # against the budget: requests when sent, tokens as reported or estimated
        self._tallies: dict[Path, _Tally] = {}

    # What a subclass supplies.

    def now(self) -> float:
        raise NotImplementedError

    async def execute(self, call: Call, by: Any, key: str) -> Any:
        """Really make a model call, a tool call or a step's call."""
        raise NotImplementedError

    def model_of(self, llm: Any) -> tuple[str, str]:
        """The name of the model that a setting means, and all about it that belongs in a call's key."""
        raise NotImplementedError

    async def recall(self, key: str, call: Call, by: Any) -> Any:
        """The recorded outcome, or `MISSING`."""
        return self.journal.replay(key, call, by)

    async def ask(self, question: Question) -> Any:
        """A person's answer, or None if nobody is there."""
        return None

    # The run.

    async def conduct(self, plan: Plan, setting: Setting, max_concurrency: int, session: str | None) -> RunFinished:
        """Run a plan to its end, whichever that is. Being cancelled is one, and is reported, not raised."""
        self._tallies[()] = tally = _Tally(self.now())
        self.emit(events.RunStarted, (), plan.sketch(), dict(setting.inputs), session)
        work = asyncio.create_task(run_members(Scope.root(self, plan, setting, max_concurrency), ()))
        status, output, error = await self._see_out(work)
        ending = (status, output, error, self.now() - tally.started, tally.usage, tuple(self.questions))
        return RunFinished(self.run_id, None, self.now(), (), *ending)

    async def _see_out(self, work: asyncio.Task[Any]) -> tuple[Status, Any, str]:
        try:
            async with asyncio.timeout(self.budget.seconds):
                return "done", (await asyncio.shield(work)).final, ""
        except Stopped as stop:
            self.cause = stop.failures[0][1] if stop.failures else None
            return stop.status, None, str(stop)
        except TimeoutError:
            self.halted = self.cause = self._over_budget("seconds")
            return "failed", None, str(self.cause)
        except asyncio.CancelledError:
            self.halted = MicrocrewError("The run was cancelled.")
            return "cancelled", None, ""
        finally:
            if work.cancel():
                await asyncio.gather(work, return_exceptions=True)

    # The engine's `World`.

    async def perform(self, call: Call, by: Any) -> Any:
        name, model = self.model_of(by) if isinstance(call, ModelRequest) else ("", "")
        key = self.journal.key(call, by, model)
        try:
            outcome = await self.recall(key, call, by)
            if not (reused := outcome is not MISSING):
                self._admit(call)
            if isinstance(call, ModelRequest):
                self.emit(events.ModelStarted, call.path, name, call.messages[call.known :], call.tools, call.schema)
            if not reused:
                self.tally(call.path, NOTHING, reused=False)
                outcome = await self._fresh(call, by, key)
                outcome = self.journal.record(key, call, by, outcome)
        except StoreError as error:
            self.halted = self.halted or error  # going on would do work that a crash could not recover
            raise Stopped([((), self.halted)]) from error
        self._report(call, outcome, reused)
        return outcome

    async def spread(self, scope: Scope, items: Sequence[Any]) -> list[Any]:
        return await run_items(scope, items)

    def retract(self, path: Path) -> None:
        self.journal.retract(path)

    def emit(self, kind: type[Event], path: Path, *fields: Any) -> None:
        node = path[-1] if path else None
        event = kind(self.run_id, address(path)[-1] if isinstance(node, int) else node, self.now(), path, *fields)
        for listener in self.listeners:
            listener(event)

    def start(self, path: Path) -> None:
        self._tallies[path] = _Tally(self.now())
        self.emit(events.NodeStarted, path)

    def finish(self, path: Path, status: Status, output: Any = None, error: str = "") -> None:
        tally = self._tallies.pop(path, None)
        spent = (self.now() - tally.started, tally.usage, bool(tally.reused) and status == "done") if tally else ()
        self.emit(events.NodeFinished, path, status, output, error, *spent)

    def tally(self, path: Path, usage: Usage, reused: bool) -> None:
        """Count a call for its node, each group around that, and the run."""
        for depth in range(len(path) + 1):
            if tally := self._tallies.get(path[:depth]):
                tally.reused = reused and tally.reused is not False
                if usage is not NOTHING:
                    tally.usage += usage

    # One call.

    def _admit(self, call: Call) -> None:
        if isinstance(call, ModelRequest) and not self.halted:
            if self.budget.requests is not None and self.requests >= self.budget.requests:
                self.halted = self._over_budget("requests")
            elif self.budget.tokens is not None and self.tokens >= self.budget.tokens:
                self.halted = self._over_budget("tokens")
            self.requests += 1
        if self.halted:
            raise self.halted

    def _over_budget(self, unit: str) -> BudgetError:
        return BudgetError(
            f"The run reached its budget of {getattr(self.budget, unit):g} {unit}. "
            "What is done is kept: resume the run to go on, with a larger Budget if need be."
        )

    async def _fresh(self, call: Call, by: Any, key: str) -> Any:
        if isinstance(call, Ask):
            return as_text(await self._consult(call.path, key, call.text, call.approval))
        # An approval is part of the call and is not recorded alone, so a call that was in flight is asked about again.
        if isinstance(call, ToolUse) and call.approve:
            answer = await self._consult(call.path, key, permission_for(call.name, call.arguments), True)
            if not approves(answer):
                return refusal(answer)
        outcome = await self.execute(call, by, key)
        if isinstance(call, ModelRequest):
            self.tally(call.path, outcome.usage, reused=False)
            self.tokens += _tokens(call, outcome)
        return outcome

    async def _consult(self, path: Path, key: str, text: str, approval: bool) -> Any:
        question = Question(digest(key)[:12], text, address(path)[-1], approval)
        answer = self.answers.pop(question.id, None)
        if answer is None:
            self.emit(events.Asked, path, question)
            answer = await self.ask(question)
        if answer is None:
            self.questions.append(question)
            raise Stopped
        return answer

    def _report(self, call: Call, outcome: Any, reused: bool) -> None:
        if reused:
            self.tally(call.path, NOTHING, reused=True)
        if isinstance(call, ModelRequest):
            self.emit(events.ModelFinished, call.path, outcome, reused)
        elif isinstance(call, ToolUse):
            self.emit(events.ToolFinished, call.path, call.id, call.name, outcome.text, outcome.failed, reused)
        elif isinstance(call, StepCall):
            self.emit(events.StepFinished, call.path, reused)


def _tokens(call: ModelRequest, reply: Reply) -> int:
    """A budget must hold even where a service reports no usage."""
    if reply.usage.total_tokens is not None:
        return reply.usage.total_tokens
    return len(repr([call.tools, *((m.content, m.tool_calls) for m in (*call.messages, reply.message))])) // 4
