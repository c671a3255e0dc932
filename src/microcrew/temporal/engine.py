"""The caller's side of `engine=`: start a run, attach to it, or go on with it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any, Self

from temporalio.client import Client, WorkflowExecutionStatus, WorkflowFailureError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from microcrew import _sync
from microcrew._core.context import Ending, RunOptions, RunStart
from microcrew._core.graph import Plan
from microcrew._messages import Question, Usage
from microcrew._values import content_of
from microcrew.errors import ConfigError, GraphError, NodeError
from microcrew.events import Event, ModelFinished, RunFinished, Status, TextDelta
from microcrew.temporal import connection
from microcrew.temporal.connection import PATIENCE, Handle, connect, persist, query, task_queue
from microcrew.temporal.definition import Definition
from microcrew.temporal.mailbox import SMALLER_HISTORY, TASK_TIMEOUT, Reader
from microcrew.temporal.payloads import FORMAT, WORKFLOW, Assignment, Start, TextRef, within_limit


class TemporalEngine:
    """A run as Temporal knows it. Each attempt is one execution of the workflow whose id is the `run_id`."""

    def __init__(self, client: Client, definition: Definition, run_id: str) -> None:
        self.client, self.definition, self.run_id = client, definition, run_id
        self.queue = task_queue(definition.plan.name)
        self.latest: Handle | None = None
        self.earlier_start: RunStart | None = None
        self.status = ""
        self.parts: dict[str, str] = {}

    @classmethod
    async def open(cls, engine: str, plan: Plan, run_id: str) -> Self:
        run = cls(await connect(engine), Definition(plan), run_id)
        with _explained(), _unless_missing():
            await run._look_up()
        return run

    def check(self, options: RunOptions, is_resumed: bool) -> None:
        """Take the run's options, or raise a `ConfigError` if it can't go on. Its models are the workers' affair."""
        self.options, self.is_resumed = options, is_resumed
        if not self.latest and (self.is_resumed or options.answers):
            raise ConfigError(
                f"Temporal has no run {self.run_id!r} to go on with. Check the run_id and the namespace. "
                "A run that began without engine= goes on without it."
            )

    async def run(self) -> Ending:
        """Follow the attempt that is under way, or the one that did all that is asked for, or else start one."""
        options = self.options
        same = self.definition.is_same(self.parts) and _content(self.earlier_start) == _content(options.start)
        if self.status == "running" and not same:
            raise ConfigError(
                f"The run {self.run_id!r} is still going, and can't change its crew, inputs or rerun= now. Attach with "
                f"its run_id alone, or end it with `temporal workflow terminate -w {self.run_id}` and run it again."
            )
        is_final = not (self.is_resumed or self.definition.rows)  # A table that is done may have rows to try again.
        attach = same and (self.status == "running" or (self.status == "done" and is_final))
        with _explained():
            handle = self.latest if self.latest and attach else await self._start(options)
            return await Follower(self.client, self.definition, options, self.queue).follow(handle)

    async def _look_up(self) -> None:
        found = await self.client.get_workflow_handle(self.run_id).describe()
        if found.workflow_type != WORKFLOW or found.parent_id:
            raise ConfigError(f"The workflow {self.run_id!r} is no run of a crew. Give another run_id.")
        self.latest = self.client.get_workflow_handle(self.run_id, run_id=found.run_id)
        cancelled = found.raw_description.workflow_extended_info.cancel_requested
        going = found.status == WorkflowExecutionStatus.RUNNING and not cancelled
        self.status = await found.memo_value("status", "running" if going else "cancelled")
        first = await anext(self.latest.fetch_history_events(page_size=1))
        (start,) = await self.client.data_converter.decode(
            first.workflow_execution_started_event_attributes.input.payloads
        )
        if start["format"] > FORMAT:
            raise ConfigError(
                f"The run {self.run_id!r} has format {start['format']}, newer than {FORMAT}. Upgrade microcrew."
            )
        self.parts = start["parts"]
        if repr(self.definition.plan.name) not in self.parts:
            raise ConfigError(f"The run {self.run_id!r} belongs to another crew. Give another run_id.")
        text = await self._text_of(TextRef(**start["job"]), self.latest)
        if text is None:  # its caller died before it had sent all of the input
            self.status = "cancelled"
            return
        job: Assignment = self.definition.values.loads(text)
        self.earlier_start = job.run_inputs()

    async def _text_of(self, ref: TextRef, handle: Handle) -> str | None:
        if not ref.mailed:
            return ref.text
        mailed: dict[str, str] = {}
        async for event in handle.fetch_history_events():
            mailed |= await connection.mail_in_event(self.client, event)
            if text := connection.joined_mail(ref, mailed):
                return text
        return None

    async def _start(self, options: RunOptions) -> Handle:
        began = {name: getattr(options.start, name) for name in ("key_format", "salt", "reruns", "rerunning")}
        settings = (options.max_concurrency, options.budget, dict(options.answers))
        job = Assignment(options.group, options.start.session, *settings, **began)
        try:
            text = self.definition.values.dumps(job)
            ref = connection.reference_to(text, "all of it", is_table=bool(self.definition.rows))
        except NodeError as error:
            raise GraphError(f"The run's input can't be sent: {error}") from None
        start = Start(
            self.definition.fingerprint, self.run_id, ref, parts=self.definition.parts, rows=self.definition.rows
        )
        if self.latest:
            start = replace(start, earlier=self.latest.run_id or "")
            with _unless_missing():  # it has closed
                await self.latest.terminate(reason="The run goes on in the next execution.")
        handle = await self.client.start_workflow(
            WORKFLOW,
            start,
            id=self.run_id,
            task_queue=self.queue,
            task_timeout=TASK_TIMEOUT,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,  # of two callers at once, one follows the other
        )
        started = self.client.get_workflow_handle(self.run_id, run_id=handle.result_run_id)
        await connection.send_by_mail(started, ref, text)
        return started


def _content(inputs: RunStart | None) -> str | None:
    return content_of([inputs.inputs, inputs.session, inputs.turns, inputs.reruns]) if inputs else None


@contextmanager
def _unless_missing() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        if error.status != RPCStatusCode.NOT_FOUND:
            raise


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except RPCError as error:
        raise ConfigError(f"Temporal refused: {error} Check the server and the TEMPORAL_* settings.") from error


# Following a workflow and its children: their events go to the caller's listeners, their questions to its person.

POLL = (0.02, 0.25)  # seconds between queries: at first, and at most


class Follower:
    def __init__(self, client: Client, definition: Definition, options: RunOptions, queue: str) -> None:
        self.client, self.definition, self.options, self.queue = client, definition, options, queue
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
                if not (await asyncio.wait([self.ending], timeout=_sync.GRACE / 2))[0]:
                    return Ending(self._cut_short("cancelled", ""))
            end, cause, received = self.ending.result()
            for number, sections in received.items():
                self.options.group.received[self.definition.plans[number].node] = sections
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
            advice = "What is done is kept: run its run_id again to go on."
            if "exceeds limit" in str(found):  # Large results have landed together, and would do so again.
                advice = SMALLER_HISTORY
            error = f"Temporal ended the run: {str(found).rstrip('.')}. {advice}"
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
                        self._emit(event)
            if waiting is not None:
                for question in self.definition.values.loads(waiting):
                    if question.id not in self.tasks:
                        self._spawn(question.id, self._answer(handle, question))
                await asyncio.sleep(pause)
                pause = min(pause * 1.2, POLL[1])

    def _emit(self, event: Event) -> None:
        if isinstance(event, ModelFinished) and not event.reused:
            self.usage += event.reply.usage
            if self.options.deltas and (text := event.reply.message.content):
                self._emit(TextDelta(event.run_id, event.node, event.time, event.path, text))
        self.options.emit(event)

    async def _answer(self, handle: Handle, question: Question) -> None:
        answer = self.options.answers.get(question.id, None)
        if answer is None and self.options.ask:
            answer = await self.options.ask(question)
        text = within_limit(self.definition.values.lenient.dumps(answer), "The answer")
        with suppress(RPCError):  # the workflow has closed
            await persist(lambda: handle.signal("mail", args=[question.id, text]))

    def _warn(self, error: Exception) -> None:
        if not self.warned and time.time() - self.heard > 5:
            self.warned = True
            logging.getLogger("microcrew").warning(
                "The run %s waits for a worker of this crew on the task queue %r (%s). Run `microcrew worker`.",
                *(self.options.run_id, self.queue, error),
            )

    def _cut_short(self, status: Status, error: str) -> RunFinished:
        """The end of a run whose workflow has not reported one, from the events that did arrive."""
        now = time.time()
        return RunFinished(self.options.run_id, None, now, (), status, None, error, now - self.began, self.usage)
