"""Executing calls on this machine."""

from __future__ import annotations

import asyncio
import functools
import inspect
import time
from collections.abc import Awaitable, Callable
from typing import Any

from microcrew import bridge
from microcrew.models.client import Models, Notify
from microcrew.records.calls import Call, Question, StepCall, ToolUse
from microcrew.records.messages import ModelRequest
from microcrew.runtime.runtime import Runtime


async def execute(call: Call, by: Any, models: Models, notify: Notify) -> Any:
    """Really make a call. `notify(kind, *fields)` gets the events that happen on the way, such as retries."""
    if isinstance(call, ModelRequest):
        return await models.complete(by, call, notify)
    if isinstance(call, ToolUse):
        return await by.attempt(call.arguments)
    assert isinstance(call, StepCall)
    return await bridge.call(by.fn, *call.args, **call.kwargs)


class LocalRuntime(Runtime):
    """A run in this process."""

    models: Models
    person: Callable[[Question], Awaitable[Any]]

    def now(self) -> float:
        return time.time()

    def model_of(self, llm: Any) -> tuple[str, str]:
        first = self.models.chain(llm)[0]
        return first.name, first.identity

    async def execute(self, call: Call, by: Any, key: str) -> Any:
        work = execute(call, by, self.models, lambda kind, *fields: self.emit(kind, call.path, *fields))
        if isinstance(call, ModelRequest) or inspect.iscoroutinefunction(by.fn):
            return await work
        task = asyncio.create_task(work)
        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            task.add_done_callback(functools.partial(self._keep_late, key, call))
            raise

    def _keep_late(self, key: str, call: Call, task: asyncio.Task[Any]) -> None:
        """A thread can't be stopped. If it finishes after its run has, `resume=` must not do its work again."""
        if not task.cancelled() and not task.exception():
            self.journal.keep(key, call, task.result())

    async def ask(self, question: Question) -> Any:
        return await self.person(question)
