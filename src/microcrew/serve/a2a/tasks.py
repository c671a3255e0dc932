"""A run as an A2A task, and its events as that task's updates."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator
from dataclasses import replace

from a2a.types import Artifact, Message, Part, Role, Task, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent

from microcrew.a2a.parts import APPROVAL, as_parts
from microcrew.records.calls import Path
from microcrew.records.events import Event, NodeStarted, RunFinished
from microcrew.serve.answer import Answer
from microcrew.serve.job import Job
from microcrew.serve.orders import Caller, digest

Update = Task | TaskStatusUpdateEvent | TaskArtifactUpdateEvent

ARTIFACT = "output"
STATES = {
    "running": TaskState.TASK_STATE_WORKING,
    "done": TaskState.TASK_STATE_COMPLETED,
    "paused": TaskState.TASK_STATE_INPUT_REQUIRED,
    "failed": TaskState.TASK_STATE_FAILED,
    "interrupted": TaskState.TASK_STATE_FAILED,
    "cancelled": TaskState.TASK_STATE_CANCELED,
}


def as_task(job: Job, caller: Caller) -> Task:
    task = Task(id=job.run_id, context_id=caller.session_id(job) or job.run_id)
    task.status.state = STATES[job.status]
    if not job.end or job.status == "running":
        return task
    task.status.timestamp.FromMilliseconds(int(job.end.time * 1000))
    if job.status == "done":
        task.artifacts.append(Artifact(artifact_id=ARTIFACT, parts=as_parts(job.end.output)))
    elif job.questions:
        _say(task, job.response())
        task.status.message.metadata.update({APPROVAL: job.questions[0].approval})
    elif job.end.error:
        _say(task, job.end.error)
    return task


def _say(task: Task, text: str) -> None:
    message = Message(message_id=digest(task.id, text, task.status.timestamp.ToMilliseconds()), role=Role.ROLE_AGENT)
    message.task_id, message.context_id = task.id, task.context_id
    message.parts.extend(as_parts(text))
    task.status.message.CopyFrom(message)


async def ended(job: Job, events: AsyncIterator[Event]) -> Job:
    """The run as its events leave it, whatever another request has made of it since."""
    async for event in events:
        job = _after(job, event)
    return job


def _after(job: Job, event: Event) -> Job:
    return replace(job, status=event.status, end=event) if isinstance(event, RunFinished) else job


async def updates(
    job: Job, caller: Caller, events: AsyncIterator[Event], speakers: list[Path]
) -> AsyncGenerator[Update]:
    working = as_task(replace(job, status="running"), caller)
    yield working
    answer, sent = Answer(speakers), ""
    async for event in events:
        job = _after(job, event)
        if isinstance(event, NodeStarted) and len(event.path) == 1:
            update = _status_update(working)
            update.metadata.update({"node": event.node})  # in a message, clients would take it for the answer
            yield update
        elif piece := answer.add(event):
            yield _artifact_update(working, as_parts(piece), append=bool(sent), is_last=False)
            sent += piece
    task = as_task(job, caller)
    for artifact in task.artifacts:
        whole = artifact.parts[0].text
        if sent and whole.startswith(sent):
            yield _artifact_update(task, as_parts(whole.removeprefix(sent)), append=True, is_last=True)
        else:  # which replaces what a model said before it had to start again
            yield _artifact_update(task, list(artifact.parts), append=False, is_last=True)
    yield _status_update(task)


def _status_update(task: Task) -> TaskStatusUpdateEvent:
    return TaskStatusUpdateEvent(task_id=task.id, context_id=task.context_id, status=task.status)


def _artifact_update(task: Task, parts: list[Part], append: bool, is_last: bool) -> TaskArtifactUpdateEvent:
    artifact = Artifact(artifact_id=ARTIFACT, parts=parts)
    return TaskArtifactUpdateEvent(
        task_id=task.id, context_id=task.context_id, artifact=artifact, append=append, last_chunk=is_last
    )
