"""A2A's methods as requests to the service. The SDK reads and writes the wire; the runs are the only state."""

from __future__ import annotations

import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import RequestHandler, validate_request_params
from a2a.server.request_handlers.response_helpers import agent_card_to_dict
from a2a.server.routes import create_jsonrpc_routes
from a2a.types import Artifact, Message, Part, Role, Task, TaskArtifactUpdateEvent, TaskState, TaskStatusUpdateEvent
from a2a.utils import errors
from fastapi import Request, Response
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse

from microcrew._a2a import APPROVAL, as_parts, values_of
from microcrew._attachments import Attachment
from microcrew._messages import NodePath, changes_in
from microcrew._values import jsonable, strict_json
from microcrew.crew import Crew
from microcrew.errors import GraphError, StoreError
from microcrew.events import Event, NodeStarted, RunFinished
from microcrew.serve.chat import Answer, streamed_agents
from microcrew.serve.dispatch import Caller, RunRequest, Submission, as_answer, digest
from microcrew.serve.guard import caller_of
from microcrew.serve.registry import CUT_SHORT, ServedRun, StoreRegistry
from microcrew.serve.schemas import decode_attachments
from microcrew.serve.service import Service, log

MAX_CONTEXT_ID = 200  # characters, as of any session's id
ERRORS = {404: errors.TaskNotFoundError, 409: errors.UnsupportedOperationError, 422: errors.InvalidParamsError}


async def respond(service: Service, request: Request) -> Response:
    handler = Handler(service, await caller_of(request))
    (route,) = create_jsonrpc_routes(handler, "/a2a", enable_v0_3_compat=True, shutdown_grace_period=4)
    response: Response = await route.endpoint(request)
    return response


class Handler(RequestHandler):
    """Answers one request of one caller."""

    def __init__(self, service: Service, caller: Caller) -> None:
        self._service, self._caller = service, caller

    @validate_request_params
    async def on_message_send(self, params: types.SendMessageRequest, context: ServerCallContext) -> types.Task:
        with _as_protocol_errors():
            run = await self._start(params, deltas=False)
            if params.configuration.return_immediately:
                return await self._task(run)
            return await self._task(await ended(run, self._service.follow(run)))

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with _as_protocol_errors():
            async for update in self._updates(await self._start(params, deltas=True)):
                yield update

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Update]:
        with _as_protocol_errors():
            async for update in self._updates(await self._open_task(params.id, errors.UnsupportedOperationError)):
                yield update

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with _as_protocol_errors():
            return await self._task(await self._service.looked_up(self._caller, params.id))

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with _as_protocol_errors():
            await self._open_task(params.id, errors.TaskNotCancelableError)
            return await self._task(await self._service.cancel(self._caller, params.id))

    async def on_list_tasks(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("Tasks are not listed. Keep a task's id, and call GetTask.")

    async def on_get_extended_agent_card(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError("There is no extended card. The public one says it all.")

    async def _refuse_push(self, params: Any, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError

    on_create_task_push_notification_config = on_delete_task_push_notification_config = _refuse_push
    on_get_task_push_notification_config = on_list_task_push_notification_configs = _refuse_push

    async def _start(self, params: types.SendMessageRequest, deltas: bool) -> ServedRun:
        """A message's id is its Idempotency-Key. Clients are not all careful with it, so its content counts too."""
        message = params.message
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError
        if len(message.context_id) > MAX_CONTEXT_ID:
            raise errors.InvalidParamsError(f"A contextId has at most {MAX_CONTEXT_ID} characters.")
        inputs = _inputs(message)
        content = [message.context_id, message.task_id, inputs]
        key = self._caller.key or digest("a2a", message.message_id, content)
        caller = replace(self._caller, key=key)
        if message.task_id:
            submission = await self._answering(message, inputs)
        else:
            submission = self._asking(message.context_id or digest(key), inputs)
        return await self._service.start(caller, replace(submission, content=content, waits=False, deltas=deltas))

    def _asking(self, context_id: str, inputs: dict[str, Any]) -> Submission:
        caller = self._caller
        session = None if caller.hops else caller.stored_session(context_id)
        as_stored = jsonable(inputs if caller.user is None else inputs | {"user": caller.user})

        async def decide() -> RunRequest:
            last = await self._service.latest(caller, context_id) if session else None
            # To the protocol that task has ended for good, but a new one would repeat what it has done.
            if last and last.status in CUT_SHORT and jsonable(last.inputs) == as_stored:
                return RunRequest(earlier=last)
            return RunRequest(inputs)

        return Submission(decide, session=session)

    async def _answering(self, message: types.Message, inputs: dict[str, Any]) -> Submission:
        arrived = time.time()

        async def decide() -> RunRequest:
            run = await self._service.known(self._caller, message.task_id)
            # What was sent before a question was asked was not meant for it.
            if not (run.end and run.questions and run.end.time <= arrived):
                raise HTTPException(409, "That task waited for no answer. Leave out the taskId to begin another.")
            is_edit = run.questions[0].tool and changes_in(inputs) is not None
            return await self._service.answer(run, inputs if is_edit else as_answer(inputs.get("message")))

        run = await self._service.known(self._caller, message.task_id)
        if run.session and message.context_id not in ("", self._caller.session_id(run)):
            raise errors.InvalidParamsError("That task belongs to another context. Leave out the contextId.")
        return Submission(decide, session=run.session)

    def _updates(self, run: ServedRun) -> AsyncGenerator[Update]:
        return updates(run, self._caller, self._service.follow(run), streamed_agents(self._service.crew))

    async def _task(self, run: ServedRun) -> types.Task:
        """A run that another replica is about to take over has not ended."""
        registry = self._service.registry
        if run.status == "interrupted" and isinstance(registry, StoreRegistry):
            is_orphan = run.run_id in await registry.orphans()
            run = replace(run, status="running") if is_orphan else await self._service.known(self._caller, run.run_id)
        return as_task(run, self._caller)

    async def _open_task(self, task_id: str, refusal: type[errors.A2AError]) -> ServedRun:
        run = await self._service.known(self._caller, task_id)
        state = (await self._task(run)).status.state
        if state not in (types.TaskState.TASK_STATE_WORKING, types.TaskState.TASK_STATE_INPUT_REQUIRED):
            raise refusal(f"The task has ended ({run.status}). GetTask says how.")
        return run


def _inputs(message: types.Message) -> dict[str, Any]:
    """Text and files are the input `message`, and the fields of a JSON object are inputs of their own."""
    try:
        values = values_of(message.parts, "\n", strict=True)
    except GraphError as error:
        raise errors.ContentTypeNotSupportedError(str(error)) from None
    objects = [decode_attachments(value) for value in values if isinstance(value, dict)]
    inputs = {name: field for fields in objects if isinstance(fields, dict) for name, field in fields.items()}
    said = [value for value in values if not isinstance(value, dict) and value != ""]
    if said:
        inputs["message"] = said[0] if len(said) == 1 and not isinstance(said[0], Attachment) else said
    if not inputs:
        raise errors.InvalidParamsError("The message is empty. Send text, a file, or an object of inputs.")
    return inputs


@contextmanager
def _as_protocol_errors() -> Iterator[None]:
    """What the protocol has no word for, such as 429, stays an HTTP status."""
    try:
        yield
    except GraphError as error:
        raise errors.InvalidParamsError(str(error)) from None
    except StoreError as error:
        log.error("%s", error)
        raise HTTPException(503, "The store can't be used; the service's log says why. Try again shortly.") from None
    except HTTPException as error:
        if error.status_code in ERRORS:
            raise ERRORS[error.status_code](error.detail) from None
        raise


# A run as an A2A task, and its events as that task's updates.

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


def as_task(run: ServedRun, caller: Caller) -> Task:
    task = Task(id=run.run_id, context_id=caller.session_id(run) or run.run_id)
    task.status.state = STATES[run.status]
    if not run.end or run.status == "running":
        return task
    task.status.timestamp.FromMilliseconds(int(run.end.time * 1000))
    if run.status == "done":
        task.artifacts.append(Artifact(artifact_id=ARTIFACT, parts=as_parts(run.end.output)))
    elif run.questions:
        _say(task, run.response())
        question = run.questions[0]
        task.status.message.metadata.update({APPROVAL: question.approval, "question": strict_json(question)})
    elif run.end.error:
        _say(task, run.end.error)
    return task


def _say(task: Task, text: str) -> None:
    message = Message(message_id=digest(task.id, text, task.status.timestamp.ToMilliseconds()), role=Role.ROLE_AGENT)
    message.task_id, message.context_id = task.id, task.context_id
    message.parts.extend(as_parts(text))
    task.status.message.CopyFrom(message)


async def ended(run: ServedRun, events: AsyncIterator[Event]) -> ServedRun:
    """The run as its events leave it, whatever another request has made of it since."""
    async for event in events:
        run = _after(run, event)
    return run


def _after(run: ServedRun, event: Event) -> ServedRun:
    return replace(run, status=event.status, end=event) if isinstance(event, RunFinished) else run


async def updates(
    run: ServedRun, caller: Caller, events: AsyncIterator[Event], agents: list[NodePath]
) -> AsyncGenerator[Update]:
    working = as_task(replace(run, status="running"), caller)
    yield working
    answer, sent = Answer(agents), ""
    async for event in events:
        run = _after(run, event)
        if isinstance(event, NodeStarted) and len(event.path) == 1:
            update = _status_update(working)
            update.metadata.update({"node": event.node})  # in a message, clients would take it for the answer
            yield update
        elif piece := answer.add(event):
            yield _artifact_update(working, as_parts(piece), append=bool(sent), is_last=False)
            sent += piece
    if not run.end:  # This replica is stopping, and another may take the run over.
        return
    task = as_task(run, caller)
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


# A crew's agent card. It names the crew's members, and keeps their prompts to itself.

TEXT_AND_DATA = ["text/plain", "application/json"]
FILES = ["image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf"]


def card_of(crew: Crew, address: str, is_guarded: bool) -> JSONResponse:
    members = [plan.name for plan in crew.prepare_run().plan.members.values()]
    description = f"The crew {crew.name}: {', '.join(members)}."
    card = types.AgentCard(
        name=crew.name,
        description=description,
        version="1",
        supported_interfaces=[
            types.AgentInterface(url=address, protocol_binding="JSONRPC", protocol_version=version)
            for version in ("1.0", "0.3")
        ],
        capabilities=types.AgentCapabilities(streaming=True),
        default_input_modes=TEXT_AND_DATA + FILES,
        default_output_modes=TEXT_AND_DATA + FILES,
        skills=[types.AgentSkill(id="run", name=crew.name, description=description, tags=members)],
    )
    if is_guarded:
        card.security_schemes["bearer"].http_auth_security_scheme.scheme = "Bearer"
        card.security_requirements.add().schemes["bearer"].SetInParent()
    return JSONResponse(agent_card_to_dict(card))
