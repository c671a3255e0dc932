"""A crew as a chat model, for any front end that speaks chat completions."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator
from typing import Any

from fastapi import APIRouter
from sse_starlette import ServerSentEvent
from starlette.exceptions import HTTPException

from microcrew._attachments import Attachment
from microcrew._messages import NodePath
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import GraphError
from microcrew.events import Event, FellBack, ModelStarted, Retrying, TextDelta
from microcrew.serve.dispatch import Caller, RunRequest, Submission, as_answer
from microcrew.serve.guard import KnownCaller
from microcrew.serve.jobs import Job, event_stream, frame
from microcrew.serve.schemas import ChatMessage, Completion, Part, decode_attachments
from microcrew.serve.service import Service

# A front end sends no id, only the history. So a question names its run, in a line that Markdown does not show.
_MARK = re.compile(r"\s*\[//\]: # \(run (\w+) question (\w+)\)\s*$")


def chat_routes(service: Service) -> APIRouter:
    routes = APIRouter(prefix="/v1", tags=["chat completions"])
    listed = {"id": service.crew.name, "object": "model", "created": int(time.time()), "owned_by": "microcrew"}

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [listed]}

    @routes.get("/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        if model != listed["id"]:
            raise HTTPException(404, f"There is no model {model!r} here. The crew is called {listed['id']!r}.")
        return listed

    @routes.post("/chat/completions")
    async def complete(body: Completion, caller: KnownCaller) -> Any:
        """Run the crew on the user's latest message, with the rest as its history."""
        content = body.model_dump(include={"messages", "user"})
        wish = Submission(
            lambda: _order(service, caller, body.messages), content, deltas=bool(body.stream), is_message=True
        )
        job = await service.start(caller, wish)
        head = {"id": f"chatcmpl-{job.run_id}", "created": int(time.time()), "model": service.crew.name}
        if body.stream:
            with_usage = bool((body.stream_options or {}).get("include_usage"))
            return event_stream(_chunks(job, head, speakers_of(service.crew), with_usage))
        await job.finished()
        choice = {"index": 0, "message": {"role": "assistant", "content": _content(job)}, "finish_reason": "stop"}
        return head | {"object": "chat.completion", "choices": [choice], "usage": _usage(job)}

    return routes


def as_history(messages: list[ChatMessage]) -> list[dict[str, str]]:
    """A caller's instructions lead the history, but never replace a backstory."""
    rules = [message.text for message in messages if message.role in ("system", "developer")]
    answered = max((place + 1 for place, message in enumerate(messages) if message.role == "assistant"), default=0)
    history = [{"role": "user", "content": "\n\n".join(filter(None, rules))}]
    for message in messages[:answered]:
        if message.role == "assistant":
            history.append({"role": "assistant", "content": _MARK.sub("", message.text)})
        elif message.role not in ("system", "developer"):
            history.append({"role": "user", "content": message.text})
    return [message for message in history if message["content"]]


async def _order(service: Service, caller: Caller, messages: list[ChatMessage]) -> RunRequest:
    start = max((n + 1 for n, message in enumerate(messages) if message.role == "assistant"), default=0)
    latest = [message for message in messages[start:] if message.role == "user"]
    text = "\n\n".join(message.text for message in latest if message.text)
    attachments = await asyncio.to_thread(_attachments, latest)
    if not (text or attachments):
        raise HTTPException(422, "There is nothing to answer. End `messages` with some text from the user.")
    said = [text, *attachments] if attachments else text
    mark = _MARK.search(messages[start - 1].text) if start else None
    job = await service.ledger.find(mark[1]) if mark else None
    if mark and job and caller.owns(job) and any(question.id == mark[2] for question in job.questions):
        return RunRequest(earlier=job, answers={mark[2]: as_answer(said if attachments else latest[-1].text)})
    return RunRequest({"message": said}, history=as_history(messages))


def _attachments(messages: list[ChatMessage]) -> list[Attachment]:
    """Only the last message is refused for one, since a front end goes on sending a message that was refused."""
    found = []
    for message in messages:
        for part in (part for part in message.parts if part.type != "text"):
            try:
                found.append(_attachment(part))
            except (HTTPException, GraphError):
                if message is messages[-1]:
                    raise
    return found


def _attachment(part: Part) -> Attachment:
    """An address is never fetched, or a caller could have the service read what only it can reach."""
    given = part.image_url or part.file or {}
    url = given if isinstance(given, str) else given.get("url") or given.get("file_data")
    attachment = decode_attachments(url)
    if not isinstance(attachment, Attachment):
        advice = "A crew reads only text, and pictures and PDFs that come as base64 data URLs. Send those alone."
        raise HTTPException(422, advice)
    return attachment


def _content(job: Job) -> str:
    return job.response() + "".join(f"\n\n[//]: # (run {job.run_id} question {q.id})" for q in job.questions[:1])


def _usage(job: Job) -> dict[str, Any] | None:
    if not job.end or job.end.usage.total_tokens is None:
        return None
    usage = job.end.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "cost": usage.cost,
    }


async def _chunks(
    job: Job, head: dict[str, Any], speakers: list[NodePath], with_usage: bool
) -> AsyncIterator[ServerSentEvent]:
    def chunk(delta: dict[str, str], finish: str | None = None, **fields: Any) -> ServerSentEvent:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return frame(head | {"object": "chat.completion.chunk", "choices": choices} | fields)

    yield chunk({"role": "assistant", "content": ""})
    answer = Answer(speakers)
    async for event in job.follow():
        if piece := answer.add(event):
            yield chunk({"content": piece})
    try:
        if piece := answer.rest(_content(job)):
            yield chunk({"content": piece})
    except HTTPException as error:
        yield frame({"error": {"message": error.detail}})
        return
    yield chunk({}, "stop")
    if with_usage:
        yield chunk({}, choices=[], usage=_usage(job))
    yield frame("[DONE]")


# A crew's answer word by word, out of its run's events.


def speakers_of(crew: Crew) -> list[NodePath]:
    """The paths of the agents whose words are the crew's answer: the last one, or the last of a router's branches."""
    last = [plan for plan in crew.prepare_run().plan.members.values() if not plan.targets]
    are_branches = all(any(whens for _, whens in plan.after) for plan in last)
    if len(last) > 1 and not are_branches:
        return []
    return [(plan.name,) for plan in last if isinstance(plan.node, Agent) and _speaks_plainly(plan.node)]


def _speaks_plainly(agent: Agent[object]) -> bool:
    return not (agent.tools or agent.output or agent.check)


class Answer:
    """What was sent can't be taken back, so a reply that starts again must catch up first."""

    def __init__(self, speakers: list[NodePath]) -> None:
        self._speakers = speakers
        self._sent = self._reply = ""

    def add(self, event: Event) -> str:
        """What there is to send now, if anything."""
        if event.path not in self._speakers:
            return ""
        if isinstance(event, ModelStarted | Retrying | FellBack):
            self._reply = ""
        elif isinstance(event, TextDelta):
            self._speakers = [event.path]
            self._reply += event.text
        text = self._reply.strip()
        if text.startswith("<") or not text.startswith(self._sent):  # a tag may open the model's reasoning
            return ""
        piece, self._sent = text.removeprefix(self._sent), text
        return piece

    def rest(self, whole: str) -> str:
        """What is left to send, now that the whole answer is known."""
        return whole.removeprefix(self._sent) if whole.startswith(self._sent) else f"\n\n{whole}"
