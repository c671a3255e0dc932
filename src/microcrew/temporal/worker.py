"""A worker: one process that serves a crew's workflows and makes their calls."""

from __future__ import annotations

import asyncio
import signal
import sys
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING

from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from microcrew.graph.plan import make_plan
from microcrew.models.client import Models
from microcrew.records.errors import ConfigError
from microcrew.temporal.activities import HEARTBEAT, Activities
from microcrew.temporal.connection import connect, task_queue
from microcrew.temporal.definition import Definition
from microcrew.temporal.workflow import SERVED, CrewWorkflow

if TYPE_CHECKING:
    from microcrew.crew import Crew

SLOTS = 100
WIND_DOWN = timedelta(seconds=20)  # for the calls in flight, when a worker is asked to stop


async def make_worker(crew: Crew, engine: str, slots: int | None = None) -> Worker:
    if slots is not None and not (isinstance(slots, int) and slots >= 1):
        raise ConfigError(f"slots={slots!r} would run nothing. Give a number from 1 up.")
    definition, models = Definition(make_plan(crew)), Models()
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
