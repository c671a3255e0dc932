"""A worker: one process that serves a crew's workflows and makes their calls."""

from __future__ import annotations

import asyncio
import logging
import signal
import sys
from collections.abc import Awaitable
from contextlib import suppress
from dataclasses import astuple, replace
from datetime import timedelta
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakValueDictionary

from temporalio import activity
from temporalio.client import Client
from temporalio.exceptions import ApplicationError, ApplicationErrorCategory
from temporalio.service import RPCError, RPCStatusCode
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from microcrew import _sync
from microcrew._core.budget import Spending
from microcrew._core.calls import Call, Resources
from microcrew._core.graph import make_plan
from microcrew._messages import Budget, ToolResult, label
from microcrew._models.client import ModelClient
from microcrew._values import clip
from microcrew.errors import ConfigError, MicrocrewError, NodeError
from microcrew.temporal import connection
from microcrew.temporal.connection import connect, query, task_queue
from microcrew.temporal.definition import Definition
from microcrew.temporal.payloads import MAX_PAYLOAD, Outcome, Start, TextRef, size
from microcrew.temporal.workflow import SERVED, CrewWorkflow
from microcrew.tools import Attempt

if TYPE_CHECKING:
    from microcrew.crew import Crew

SLOTS = 100
WIND_DOWN = timedelta(seconds=20)  # for the calls in flight, when a worker is asked to stop


async def make_worker(crew: Crew, engine: str, slots: int | None = None) -> Worker:
    if slots is not None and not (isinstance(slots, int) and slots >= 1):
        raise ConfigError(f"slots={slots!r} would run nothing. Give a number from 1 up.")
    definition, models = Definition(make_plan(crew)), ModelClient()
    models.check(plan.llm for plan in definition.plans if plan.node.uses_model)
    definition.functions.add_all(definition.plans)
    client, queue = await connect(engine), task_queue(definition.plan.name)
    SERVED[queue] = (client.identity, definition, models)
    activities = Activities(client, definition, models)
    return Worker(
        client,
        task_queue=queue,
        workflows=[CrewWorkflow],
        activities=[activities.perform, activities.recall, activities.read],
        workflow_runner=UnsandboxedWorkflowRunner(),  # the engine is deterministic, and needs the worker's own crew
        max_concurrent_activities=slots or SLOTS,
        max_heartbeat_throttle_interval=timedelta(seconds=HEARTBEAT),
        sticky_queue_schedule_to_start_timeout=timedelta(seconds=2),
        graceful_shutdown_timeout=WIND_DOWN,
    )


async def until_stopped(crew: Crew, engine: str, slots: int | None) -> None:
    worker, stop = await make_worker(crew, engine, slots), asyncio.Event()
    with suppress(NotImplementedError, RuntimeError):  # on Windows, and off the main thread
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop.set)
    try:
        async with worker:
            place = f"the task queue {worker.task_queue!r} in the namespace {worker.client.namespace!r}"
            print(f"Working for {crew.name!r} on {place}, {slots or SLOTS} calls at a time.", file=sys.stderr)
            await stop.wait()
    except RuntimeError as error:
        raise ConfigError(f"Temporal turned the worker away: {error}. Check the TEMPORAL_* settings.") from error


# What a worker does for workflows: make a call, look one up in an earlier history, or read a long text.

T = TypeVar("T")

HEARTBEAT = 1.0  # seconds; a call also learns with each one whether it was cancelled
KEPT_HISTORIES = 8
KEPT_OVERDUE = 100  # Tool calls that go on after their time-out, in case a model makes them again.


class Activities:
    def __init__(self, client: Client, definition: Definition, models: ModelClient) -> None:
        self.client, self.definition, self.models = client, definition, models
        self._histories: dict[str, dict[str, str | None]] = {}
        self._shelves: WeakValueDictionary[str, _Shelf] = WeakValueDictionary()
        self._overdue: dict[str, Attempt] = {}
        self._reading = asyncio.Lock()

    @activity.defn
    async def perform(self, fingerprint: str, key: str, request: TextRef) -> Outcome:
        """A call that fails is an outcome too, so that Temporal repeats only the calls whose worker was lost."""
        text = await request.open(self.read)
        # On a loop of its own, so that async code which blocks does not stop the heartbeats.
        made = asyncio.run_coroutine_threadsafe(self._make(fingerprint, key, text), _sync._background())
        return await self._deliver(await _beating(asyncio.wrap_future(made)))

    @activity.defn
    async def read(self, ref: TextRef, offset: int) -> str:
        shelf = self._shelves.setdefault(ref.execution, _Shelf(self.client, (ref.workflow_id, ref.execution)))
        return await _beating(shelf.read(ref.number, offset))

    @activity.defn
    async def recall(self, run_id: str, execution: str, key: str, old_keys: str = "") -> Outcome:
        outcomes = await _beating(self._cached(run_id, execution))
        texts = (outcomes[name] for name in (key, *old_keys.split()) if name in outcomes)
        return await self._deliver(Outcome(key, next(texts, None)))

    async def _deliver(self, outcome: Outcome) -> Outcome:
        ref = connection.reference_to(outcome.text or "", "its result")
        if not (ref.mailed and outcome.text):
            return outcome
        info = activity.info()
        handle = self.client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        await _beating(connection.send_by_mail(handle, ref, outcome.text))
        return replace(outcome, text=None, mailed=ref)

    async def _make(self, fingerprint: str, key: str, request: str) -> Outcome:
        values = self.definition.values
        events: list[Any] = []
        _sync.inside_run.set(True)
        current = _sync.CurrentCall(key, Spending(Budget()))
        text, error = None, ""
        try:
            of_format_1 = request.startswith('["fields"')  # whose fingerprint no later release can work out
            if fingerprint != self.definition.fingerprint and not of_format_1:
                raise ConfigError(self.definition.mismatch(f"The worker {self.client.identity}", {}))
            call, depth = values.loads(request), 0
            if isinstance(call, tuple):  # Before format 3, the call came alone.
                depth = call[3] if len(call) > 3 else 0
                call, current.id, left = call[:3]
                current.spending = Spending(left)
            _sync.current_call.set(current)
            text = await self._execute(call, depth, events)
        except Exception as failure:
            error = values.dumps(_bounded(failure))
        spent = values.dumps([current.usages, astuple(current.spending.spent)[:3]]) if current.usages else ""
        return Outcome(key, text, error, values.dumps(events), spent=spent)

    async def _execute(self, call: Call[Any], depth: int, events: list[Any]) -> str:
        plan = self.definition.plan.find(call.path[depth:])
        call = call.bound_to(plan)
        while len(self._overdue) > KEPT_OVERDUE:
            self._overdue.pop(next(iter(self._overdue))).cancel()

        def emit(kind: Any, *fields: Any) -> None:
            events.append((kind.kind, fields))

        resources = Resources(self.models, asyncio.Semaphore(), emit, self._overdue)
        try:
            outcome = await call.execute(resources)
        except Exception as error:
            trace = not isinstance(error, MicrocrewError)
            logging.getLogger("microcrew").warning("%s failed: %s", label(call.path), error, exc_info=trace)
            raise
        text = call.dump(outcome)
        if size(text) > MAX_PAYLOAD and isinstance(outcome, ToolResult) and plan.node.uses_model:
            text = call.dump(replace(outcome, text=clip(outcome.text, MAX_PAYLOAD // 15)))  # a model sees less anyway
        connection.reference_to(text, "its result")  # one that is too long fails here, as the call's outcome
        return text

    async def _cached(self, run_id: str, execution: str) -> dict[str, str | None]:
        async with self._reading:
            outcomes = self._histories.pop(execution, None)
            self._histories[execution] = await self._history(run_id, execution) if outcomes is None else outcomes
            if len(self._histories) > KEPT_HISTORIES:
                del self._histories[next(iter(self._histories))]
            return self._histories[execution]

    async def _history(self, workflow_id: str, execution: str, is_child: bool = False) -> dict[str, str | None]:
        """The outcomes, by key, in an execution's history, in its children's, and in those that it resumed."""
        decode = self.client.data_converter.decode
        found: dict[str, str | None] = {}
        mailed: dict[str, str] = {}
        try:
            async for event in self.client.get_workflow_handle(workflow_id, run_id=execution).fetch_history_events():
                mailed |= await connection.mail_in_event(self.client, event)
                if not is_child and (payloads := event.workflow_execution_started_event_attributes.input.payloads):
                    (start,) = await decode(payloads, [Start])
                    found |= await self._history(workflow_id, start.earlier) if start.earlier else {}
                elif (child := event.child_workflow_execution_started_event_attributes.workflow_execution).run_id:
                    found |= await self._history(child.workflow_id, child.run_id, is_child=True)
                elif payloads := event.activity_task_completed_event_attributes.result.payloads:
                    (result,) = await decode(payloads)
                    if isinstance(result, dict) and result["text"] is not None:
                        found[result["key"]] = result["text"]
                    elif isinstance(result, dict) and result.get("mailed"):
                        found[result["key"]] = connection.joined_mail(TextRef(**result["mailed"]), mailed)
                elif "note" in (memo := event.workflow_properties_modified_event_attributes.upserted_memo.fields):
                    found |= (await decode([memo["note"]]))[0]
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:  # past the namespace's retention period
                raise
        return found


class _Shelf:
    """A busy workflow takes one query at a time, so each asks for all the pages that this worker is waiting for."""

    def __init__(self, client: Client, workflow: tuple[str, str]) -> None:
        self.client, self.workflow, self.turn = client, workflow, asyncio.Lock()
        self.pages: dict[tuple[int, int], str | None] = {}

    async def read(self, number: int, offset: int) -> str:
        self.pages[number, offset] = None
        try:
            async with self.turn:
                while (page := self.pages.setdefault((number, offset))) is None:
                    wanted = [place for place, page in self.pages.items() if page is None]
                    self.pages.update(
                        zip(wanted, await query(self.client, self.workflow, "shelf", *wanted), strict=False)
                    )
            return page
        finally:
            self.pages.pop((number, offset), None)


def _bounded(error: Exception) -> Exception:
    return error if len(str(error)) < 100_000 else NodeError(clip(f"{type(error).__name__}: {error}", 100_000))


async def _beating(work: Awaitable[T]) -> T:
    """Await some work, and keep telling Temporal that this worker is alive."""
    future = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([future], timeout=HEARTBEAT))[0]:
            activity.heartbeat()
        return future.result()
    except asyncio.CancelledError:  # with its run, or as the worker stops; neither is worth a traceback in the log
        raise ApplicationError("The call was stopped.", category=ApplicationErrorCategory.BENIGN) from None
    finally:
        future.cancel()
