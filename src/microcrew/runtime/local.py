"""The engine that runs a crew in this process."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from microcrew import bridge
from microcrew.engine.calls import MISSING, Call, Means
from microcrew.graph.plan import Plan
from microcrew.models.client import Models
from microcrew.records.calls import Path, Question
from microcrew.records.events import Notice, Status
from microcrew.runtime.engine import Ending, Order
from microcrew.runtime.inputs import RunInputs
from microcrew.runtime.journal import Key, Unfinished
from microcrew.runtime.runtime import Runtime
from microcrew.tools.attempt import Attempt

T = TypeVar("T")

TOOLS_PER_SLOT = 2  # tool calls at work in the whole run, for each node that may be


class LocalEngine:
    earlier_inputs: RunInputs | None = None

    def check(self, order: Order, plans: list[Plan]) -> None:
        self.models = Models(order.deltas)
        llms = [plan.llm for plan in plans if plan.node.uses_model]
        priced = order.budget.dollars is not None or bool(order.outer and order.outer.spending.counts_dollars)
        self.models.check(llms, priced)

    async def conduct(self, order: Order) -> Ending:
        return await LocalRuntime(order, self.models).conduct()


class LocalRuntime(Runtime):
    def __init__(self, order: Order, models: Models) -> None:
        super().__init__(order, models)
        self._tool_slots = asyncio.Semaphore(TOOLS_PER_SLOT * order.max_concurrency)
        self._overdue: dict[Path, dict[str, Attempt]] = {}

    def now(self) -> float:
        return time.time()

    async def make(self, call: Call[T], key: Key) -> T:
        def left_running(thread: Future[Any]) -> None:
            self.journal.recorded.unfinished[key.name] = Unfinished(call, thread)

        overdue, copy = self._overdue.setdefault(call.path, {}), functools.partial(self.journal.copy_for, call.path)
        return await call.make(
            Means(self.models, self._tool_slots, self.emitter(call.path), overdue, copy, left_running)
        )

    def finish(self, path: Path, status: Status, output: Any = None, error: str = "") -> None:
        for attempt in self._overdue.pop(path, {}).values():
            attempt.cancel()
        super().finish(path, status, output, error)

    async def recall(self, call: Call[Any], key: Key) -> Any:
        outcome = self.journal.replay(key, call)
        unfinished = self.journal.recorded.unfinished.get(key.name)
        if outcome is not MISSING or not unfinished:
            return outcome
        if not unfinished.thread.done():
            self.emit(Notice, call.path, "A call of the interrupted run is still at work, and is waited for.")
            await bridge.wait_for(unfinished.thread)
        outcome = unfinished.outcome()
        return outcome if outcome is MISSING else self.journal.record(key, call, outcome)

    async def ask(self, question: Question) -> Any:
        return await self.order.person(question) if self.order.person else None

    async def compute(self, fn: Callable[[], T]) -> T:
        return await bridge.result_of(bridge.start(fn))
