"""The caller's side of `engine=`: start a run, attach to it, or go on with it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Self

from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from microcrew.graph.plan import Plan
from microcrew.records.errors import ConfigError, GraphError, NodeError
from microcrew.records.values import content_of
from microcrew.runtime.engine import Ending, Order
from microcrew.runtime.inputs import RunInputs
from microcrew.temporal import mail
from microcrew.temporal.connection import Handle, connect, task_queue
from microcrew.temporal.definition import Definition
from microcrew.temporal.follower import Follower
from microcrew.temporal.payloads import FORMAT, WORKFLOW, Assignment, Start, TextRef
from microcrew.temporal.post import TASK_TIMEOUT


class TemporalEngine:
    """A run as Temporal knows it. Each attempt is one execution of the workflow whose id is the `run_id`."""

    def __init__(self, client: Client, definition: Definition, run_id: str) -> None:
        self.client, self.definition, self.run_id = client, definition, run_id
        self.queue = task_queue(definition.plan.name)
        self.latest: Handle | None = None
        self.earlier_inputs: RunInputs | None = None
        self.status = ""
        self.parts: dict[str, str] = {}

    @classmethod
    async def open(cls, engine: str, plan: Plan, run_id: str) -> Self:
        run = cls(await connect(engine), Definition(plan), run_id)
        with _explained(), _unless_missing():
            await run._look_up()
        return run

    def check(self, order: Order, plans: list[Plan]) -> None:
        """The models are the workers' affair."""
        if not self.latest and (order.resumed or order.answers):
            raise ConfigError(
                f"Temporal has no run {self.run_id!r} to go on with. Check the run_id and the namespace. "
                "A run that began without engine= goes on without it."
            )

    async def conduct(self, order: Order) -> Ending:
        """Follow the attempt that is under way, or the one that did all that is asked for, or else start one."""
        same = self.definition.is_same(self.parts) and _content(self.earlier_inputs) == _content(order.inputs)
        if self.status == "running" and not same:
            raise ConfigError(
                f"The run {self.run_id!r} is still going, and can't change its crew, inputs or rerun= now. Attach with "
                f"its run_id alone, or end it with `temporal workflow terminate -w {self.run_id}` and run it again."
            )
        attach = same and (self.status == "running" or (self.status == "done" and not order.resumed))
        with _explained():
            handle = self.latest if self.latest and attach else await self._start(order)
            return await Follower(self.client, self.definition, order, self.queue).follow(handle)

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
        self.earlier_inputs = job.run_inputs()

    async def _text_of(self, ref: TextRef, handle: Handle) -> str | None:
        if not ref.mailed:
            return ref.text
        mailed: dict[str, str] = {}
        async for event in handle.fetch_history_events():
            mailed |= await mail.in_event(self.client, event)
            if text := mail.joined(ref, mailed):
                return text
        return None

    async def _start(self, order: Order) -> Handle:
        began = {name: getattr(order.inputs, name) for name in ("key_format", "salt", "reruns", "rerunning")}
        settings = (order.max_concurrency, order.budget, order.answers)
        job = Assignment(order.environment, order.inputs.session, *settings, **began)
        try:
            text = self.definition.values.dumps(job)
            ref = mail.reference_to(text, "all of it")
        except NodeError as error:
            raise GraphError(f"The run's input can't be sent: {error}") from None
        start = Start(self.definition.fingerprint, self.run_id, ref, parts=self.definition.parts)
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
        await mail.send(started, ref, text)
        return started


def _content(inputs: RunInputs | None) -> str | None:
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
