"""The workflow: one attempt at a run, or a chunk of a large map."""

from __future__ import annotations

import asyncio
from contextlib import suppress

from temporalio import workflow
from temporalio.exceptions import FailureError

from microcrew.models.client import Models
from microcrew.records.errors import ConfigError, MicrocrewError, RunError
from microcrew.temporal.definition import Definition
from microcrew.temporal.post import Post
from microcrew.temporal.runtime import WorkflowRuntime
from microcrew.temporal.wire import FORMAT, WORKFLOW, Start

LINGER = 30  # seconds that a finished run waits for its caller, since reading a closed workflow replays all of it

# By task queue: the worker's name, its crew and its models. Temporal makes the workflow object, with no arguments.
SERVED: dict[str, tuple[str, Definition, Models]] = {}


@workflow.defn(name=WORKFLOW, sandboxed=False, failure_exception_types=[MicrocrewError])
class CrewWorkflow:
    @workflow.run
    async def run(self, start: Start) -> str:
        worker, definition, models = SERVED[workflow.info().task_queue]
        same = (start.format, start.fingerprint) == (FORMAT, definition.fingerprint)
        if not (same and start.parts.items() <= definition.parts.items()):
            # A run that is under way is left for a worker that matches: any other error only fails this turn.
            error = RuntimeError if workflow.unsafe.is_replaying() else ConfigError
            raise error(definition.mismatch(f"The worker {worker}", start.parts))
        post = Post(definition.values)
        job = definition.values.loads(await post.receive(start.job))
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


async def _conduct(runtime: WorkflowRuntime, post: Post) -> str:
    job, plans = runtime.job, runtime.definition.plans
    end = await runtime.conduct(runtime.definition.plan, job.setting, job.max_concurrency, job.session)
    received = {n: job.setting.received[plan.node] for n, plan in enumerate(plans) if plan.node in job.setting.received}
    post.log.add(("end", end, runtime.cause, received))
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
