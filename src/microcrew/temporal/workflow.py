"""The workflow: one attempt at a run, or a chunk of a large map."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import FailureError

from microcrew.models.client import Models
from microcrew.records.errors import ConfigError, MicrocrewError, RunError
from microcrew.temporal.definition import Definition
from microcrew.temporal.payloads import FORMAT, WORKFLOW, Start
from microcrew.temporal.post import Post
from microcrew.temporal.runtime import WorkflowRuntime

LINGER = 30  # seconds that a finished run waits for its caller, since reading a closed workflow replays all of it

# By task queue: the worker's name, its crew and its models. Temporal makes the workflow object, with no arguments.
SERVED: dict[str, tuple[str, Definition, Models]] = {}


@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[MicrocrewError])
class CrewWorkflow:
    @workflow.run
    async def run(self, start: Start) -> str:
        worker, definition, models = SERVED[workflow.info().task_queue]
        if not _fits(start, definition):
            # A run that is under way is left for a worker that matches: any other error only fails this turn.
            error = RuntimeError if workflow.unsafe.is_replaying() else ConfigError
            raise error(definition.mismatch(f"The worker {worker}", start.parts))
        post = Post(definition.values)
        job = definition.values.loads(await post.receive(start.job))
        if job.budget.dollars is not None and not workflow.unsafe.is_replaying():
            models.check((plan.llm for plan in definition.plans if plan.node.uses_model), priced=True)
        runtime = WorkflowRuntime(post, definition, models, start, job)
        if parent := workflow.info().parent:
            spent, report = await runtime.conduct_items()
            post.log.add(("end",))
            handle = workflow.get_external_workflow_handle(parent.workflow_id, run_id=parent.run_id)
            await handle.signal("mail", args=[workflow.info().workflow_id, [spent, post.shelve(report)]])
            await post.released.wait()
            await _release_children(post)
            return "done"
        return await _conduct(runtime, post)


def _fits(start: Start, definition: Definition) -> bool:
    if start.format == 1:  # a child has no parts, and its parent has compared them
        return not definition.differences(start.parts)
    same = start.format <= FORMAT and start.fingerprint == definition.fingerprint
    return same and not definition.differences(start.parts)


async def _conduct(runtime: WorkflowRuntime, post: Post) -> str:
    end, cause = await runtime.conduct()
    by_node, plans = runtime.job.environment.received, runtime.definition.plans
    received = {number: by_node[plan.node] for number, plan in enumerate(plans) if plan.node in by_node}
    post.log.add(("end", end, cause, received))
    workflow.upsert_memo({"status": end.status})
    if end.status == "paused":
        await asyncio.Event().wait()  # open, so never deleted, until the attempt that has the answers replaces it
    with suppress(TimeoutError):
        await asyncio.wait_for(post.released.wait(), LINGER)
    await _release_children(post)
    if end.status == "cancelled":
        raise asyncio.CancelledError
    if end.status == "failed":
        raise RunError(end.error)
    return end.status


async def _release_children(post: Post) -> None:
    async def release(child: workflow.ChildWorkflowHandle[object, object]) -> None:
        with suppress(FailureError):  # it has ended already
            await child.signal("release")
            await child

    await asyncio.gather(*map(release, post.children))
