"""Following a workflow and its children: their events go to the caller's listeners, their questions to its person."""

from __future__ import annotations

import asyncio
import logging
import time
from contextlib import suppress
from typing import Any

from temporalio.client import Client, WorkflowFailureError
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from microcrew import bridge
from microcrew.records.calls import Question
from microcrew.records.errors import ConfigError
from microcrew.records.events import Event, ModelFinished, RunFinished, Status, TextDelta
from microcrew.records.usage import Usage
from microcrew.runtime.engine import Ending, Order
from microcrew.temporal.connection import PATIENCE, Handle, persist, query
from microcrew.temporal.definition import Definition
from microcrew.temporal.log import Reader
from microcrew.temporal.payloads import within_limit

POLL = (0.02, 0.25)  # seconds between queries: at first, and at most


class Follower:
    def __init__(self, client: Client, definition: Definition, order: Order, queue: str) -> None:
        self.client, self.definition, self.order, self.queue = client, definition, order, queue
        self.began = self.heard = time.time()
        self.usage = Usage()
        self.warned = False
        self.tasks: dict[str, asyncio.Task[Any]] = {}  # by child or question
        self.ending: asyncio.Future[tuple[RunFinished, Exception | None, dict[int, Any]]] = asyncio.Future()

    async def follow(self, handle: Handle) -> Ending:
        """To the run's end. Cancelling this cancels the run; any other way of leaving lets it go on."""
        self._spawn("", self._read_root(handle))
        try:
            try:
                await asyncio.shield(self.ending)
            except asyncio.CancelledError:
                with suppress(RPCError):
                    await handle.cancel(rpc_timeout=PATIENCE)
                if not (await asyncio.wait([self.ending], timeout=bridge.GRACE / 2))[0]:
                    return Ending(self._cut_short("cancelled", ""))
            end, cause, received = self.ending.result()
            for number, sections in received.items():
                self.order.environment.received[self.definition.plans[number].node] = sections
            with suppress(RPCError, WorkflowFailureError, TimeoutError, asyncio.CancelledError):
                await handle.signal("release", rpc_timeout=PATIENCE)  # failing this, it closes by itself
                await asyncio.wait_for(handle.result(), 2 if end.status in ("done", "failed") else 0)
            return Ending(end, cause)
        finally:
            for task in self.tasks.values():
                task.cancel()

    def _spawn(self, name: str, work: Any) -> None:
        def check(task: asyncio.Task[Any]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self.ending.done():
                self.ending.set_exception(error)

        self.tasks[name] = asyncio.create_task(work)
        self.tasks[name].add_done_callback(check)

    async def _read_root(self, handle: Handle) -> None:
        found = await self._read_unless_broken(handle)
        if isinstance(found, ApplicationError) and found.type == "ConfigError":
            raise ConfigError(found.message)
        if isinstance(found, BaseException):
            error = f"Temporal ended the run: {found}. What is done is kept: run its run_id again to go on."
            found = (self._cut_short("failed", error), None, {})
        self.ending.set_result(found)

    async def _read_unless_broken(self, handle: Handle) -> Any:
        """The log's last entry, or why the workflow closed without one."""
        reading, broken = asyncio.create_task(self._read(handle)), asyncio.create_task(self._breakage(handle))
        try:
            await asyncio.wait([reading, broken], return_when=asyncio.FIRST_COMPLETED)
            return reading.result() if reading.done() else broken.result() or await reading
        finally:
            reading.cancel()
            broken.cancel()

    async def _breakage(self, handle: Handle) -> BaseException | None:
        try:
            await persist(handle.result)
        except WorkflowFailureError as failure:
            if not await (await persist(handle.describe)).memo_value("status", None):
                return failure.cause
        return None

    async def _read(self, handle: Handle) -> Any:
        workflow, reader, pause = (handle.id, handle.run_id or ""), Reader(self.definition.values), POLL[0]
        while True:
            page, waiting = await query(self.client, workflow, "log", *reader.place, on_trouble=self._warn)
            self.heard, self.warned = time.time(), False
            for entry in reader.entries(page):
                match entry:
                    case ("child", name):
                        self._spawn(name, self._read_unless_broken(self.client.get_workflow_handle(name)))
                    case ("join", name):
                        await asyncio.wait([self.tasks[name]])
                    case ("end", *ending):
                        return ending
                    case event:
                        self._tell(event)
            if waiting is not None:
                for question in self.definition.values.loads(waiting):
                    if question.id not in self.tasks:
                        self._spawn(question.id, self._answer(handle, question))
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, POLL[1])

    def _tell(self, event: Event) -> None:
        if isinstance(event, ModelFinished) and not event.reused:
            self.usage += event.reply.usage
            if self.order.deltas and (text := event.reply.message.content):
                self._tell(TextDelta(event.run_id, event.node, event.time, event.path, text))
        self.order.tell(event)

    async def _answer(self, handle: Handle, question: Question) -> None:
        answer = self.order.answers.pop(question.id, None)
        if answer is None and self.order.person:
            answer = await self.order.person(question)
        text = within_limit(self.definition.values.lenient.dumps(answer), "The answer")
        with suppress(RPCError):  # the workflow has closed
            await persist(lambda: handle.signal("mail", args=[question.id, text]))

    def _warn(self, error: Exception) -> None:
        if not self.warned and time.time() - self.heard > 5:
            self.warned = True
            logging.getLogger("microcrew").warning(
                "The run %s waits for a worker of this crew on the task queue %r (%s). Run `microcrew worker`.",
                *(self.order.run_id, self.queue, error),
            )

    def _cut_short(self, status: Status, error: str) -> RunFinished:
        """The end of a run whose workflow has not reported one, from the events that did arrive."""
        now = time.time()
        return RunFinished(self.order.run_id, None, now, (), status, None, error, now - self.began, self.usage)
