"""The A2A protocol, by the official SDK: the client behind `Remote`, and values as a message's parts."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import httpx
from a2a import types
from a2a.client import A2ACardResolver, A2AClientError, Client, ClientConfig, ClientFactory
from a2a.helpers import get_message_text, new_data_part
from a2a.types import CancelTaskRequest, GetTaskRequest, Message, Part, Role, SendMessageRequest, Task, TaskState
from a2a.utils.errors import A2AError, TaskNotFoundError
from google.protobuf.json_format import MessageToDict, ParseError

from microcrew._attachments import Attachment
from microcrew._models import transport
from microcrew._sync import call_id
from microcrew._values import jsonable, strict_json, valid_unicode, with_attachments
from microcrew.errors import GraphError, NodeError

POLL = 0.5  # seconds between looks at a task that does not stream
CANCEL_WITHIN = 5.0  # seconds
AT_WORK = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)


async def send(url: str, headers: dict[str, str], said: list[Any], task: dict[str, str]) -> dict[str, Any]:
    """Returns the state of a run, as a served crew gives it. `task` is empty, or the `run_id` of such a state."""
    parts = [part for value in said for part in as_parts(value)]
    message = Message(message_id=call_id(), role=Role.ROLE_USER, parts=parts)
    message.task_id, message.context_id = task.get("id", ""), task.get("context", "")
    timeout = httpx.Timeout(None, connect=20)
    try:
        async with httpx.AsyncClient(
            headers=headers, timeout=timeout, verify=transport.trusted(), trust_env=False
        ) as http:
            client = await _connect(http, url, is_answer=bool(task))
            return _state(await _outcome(client, message))
    except (A2AError, GraphError, ParseError, ValueError) as error:
        raise NodeError(_explain(error)) from None


async def _connect(http: httpx.AsyncClient, url: str, is_answer: bool) -> Client:
    card = await A2ACardResolver(http, url).get_agent_card()
    for interface in card.supported_interfaces:
        # The token is for the host that the user named. A card behind a proxy often names another, too.
        if interface.url.startswith("http"):
            interface.url = str(httpx.URL(url).copy_with(raw_path=httpx.URL(interface.url).raw_path))
    # An answer is waited for, since its task could otherwise come back still asking the same question.
    config = ClientConfig(
        httpx_client=http, polling=not is_answer, supported_protocol_bindings=["JSONRPC", "HTTP+JSON"]
    )
    return ClientFactory(config).create(card)


async def _outcome(client: Client, message: Message) -> Task | Message:
    task_id, has_begun, sent = message.task_id, False, Task()
    try:
        try:
            async for event in client.send_message(SendMessageRequest(message=message)):
                if event.HasField("message"):
                    return event.message
                task_id = event.task.id or event.status_update.task_id or event.artifact_update.task_id
                has_begun = True
                _add_event(sent, event)
        except A2AClientError:
            if not has_begun:  # otherwise only the stream broke, and the task may well go on
                raise
        while (task := await client.get_task(GetTaskRequest(id=task_id))).status.state in AT_WORK:
            await asyncio.sleep(POLL)
        return task
    except TaskNotFoundError:  # An agent need not keep a task that has ended.
        if not has_begun or sent.status.state in AT_WORK:
            raise
        return sent
    except asyncio.CancelledError:
        if task_id:
            with suppress(A2AError, TimeoutError):
                await asyncio.wait_for(client.cancel_task(CancelTaskRequest(id=task_id)), CANCEL_WITHIN)
        raise


def _add_event(task: Task, event: types.StreamResponse) -> None:
    if event.HasField("task"):
        task.CopyFrom(event.task)
    elif event.HasField("status_update"):
        task.history.append(task.status.message)
        task.status.CopyFrom(event.status_update.status)
    else:
        piece = event.artifact_update.artifact
        known = next((one for one in task.artifacts if one.artifact_id == piece.artifact_id), None)
        artifact = task.artifacts.add() if known is None else known
        if not event.artifact_update.append:
            artifact.Clear()
        artifact.MergeFrom(piece)


def _state(outcome: Task | Message) -> dict[str, Any]:
    if isinstance(outcome, Message):
        return {"status": "done", "output": _output(values_of(outcome.parts, "\n"))}
    state, message = outcome.status.state, outcome.status.message
    if state == TaskState.TASK_STATE_COMPLETED:
        last = next((one for one in reversed([*outcome.history, message]) if one.parts), message)
        message = message if last.role == Role.ROLE_USER else last  # An answer may be in the history alone.
        values = [value for artifact in outcome.artifacts for value in values_of(artifact.parts, "")]
        return {"status": "done", "output": _output(values or values_of(message.parts, "\n"))}
    if state == TaskState.TASK_STATE_INPUT_REQUIRED:
        is_approval = MessageToDict(message.metadata).get(APPROVAL) is True
        text = get_message_text(message) or "The agent needs more to go on with."
        question = {"id": "", "text": text.removesuffix(YES_OR_NO) if is_approval else text, "approval": is_approval}
        own = _with_integers(MessageToDict(message.metadata)).get("question")  # A served crew says more.
        question |= own if isinstance(own, dict) and own.keys() >= {"id", "text", "in_doubt"} else {}
        return {
            "status": "paused",
            "run_id": {"id": outcome.id, "context": outcome.context_id},
            "questions": [question],
        }
    ending = TaskState.Name(state).removeprefix("TASK_STATE_").lower().replace("_", " ")
    raise NodeError(f"its task ended as {ending}. {get_message_text(message)}".strip())


def _output(values: list[Any]) -> Any:
    if all(isinstance(value, str) for value in values):
        return "\n\n".join(values)
    return jsonable(values[0] if len(values) == 1 else values)


def _explain(error: Exception) -> str:
    cause = error.__cause__
    if isinstance(cause, httpx.HTTPStatusError):
        advice = "Check the token." if cause.response.status_code in (401, 403) else "Check the url."
        return f"{cause.request.url.path} answered {cause.response.status_code} ({cause.response.text[:300]}). {advice}"
    if isinstance(cause, httpx.RequestError):
        return f"it could not be reached ({cause}). Check that the agent is served there."
    return str(error)


# Values as the parts of an A2A message or artifact, and back.

APPROVAL = "approval"  # the key in a question's metadata that says so
YES_OR_NO = " (yes/no)"


def as_parts(value: Any) -> list[Part]:
    """Text, a file, a list of texts and files, or else data."""
    value = with_attachments(strict_json(value))
    items = value if _is_text_and_files(value) else [value]
    return [_as_part(item) for item in items]


def _is_text_and_files(value: Any) -> bool:
    if not (isinstance(value, list) and any(isinstance(item, Attachment) for item in value)):
        return False
    return all(isinstance(item, str | Attachment) for item in value)


def _as_part(value: Any) -> Part:
    if isinstance(value, str):
        return Part(text=valid_unicode(value))
    if isinstance(value, Attachment):
        return Part(raw=value.data, media_type=value.media_type, filename=value.name)
    return new_data_part(strict_json(value), "application/json")


def values_of(parts: Iterable[Part], between: str, strict: bool = False) -> list[Any]:
    """A value for each part, but for texts in a row, which `between` joins. An address is never fetched.

    A file that can't be an attachment is only named, or with `strict` is an error.
    """
    values: list[Any] = []
    for part in parts:
        try:
            value = _value_of(part)
        except GraphError as error:
            if strict:
                raise
            value = f"[{part.filename or part.media_type or 'A file'} is left out. {error}]"
        if values and isinstance(value, str) and isinstance(values[-1], str):
            values[-1] += (between if part.HasField("text") else "\n") + value
        else:
            values.append(value)
    return values


def _value_of(part: Part) -> Any:
    if part.HasField("data"):
        return _with_integers(MessageToDict(part.data))
    if part.HasField("url"):
        return f"<{part.url}>"
    if part.HasField("raw") and re.match(r"text/|application/(.*\+)?(json|xml|yaml)\b", part.media_type):
        return part.raw.decode(errors="replace")
    if part.HasField("raw"):
        attachment = Attachment(part.raw)
        attachment.name = part.filename
        return attachment
    return part.text


def _with_integers(value: Any) -> Any:
    """The protocol has only floats, and an order 1042 must not become 1042.0."""
    if isinstance(value, list):
        return [_with_integers(item) for item in value]
    if isinstance(value, dict):
        return {key: _with_integers(item) for key, item in sorted(value.items())}  # it keeps no order either
    return int(value) if isinstance(value, float) and value.is_integer() else value
