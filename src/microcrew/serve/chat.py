"""A crew as a chat model, for any front end that speaks chat completions."""

import json
import re
import time
from collections.abc import AsyncIterator
from typing import Any, Literal

from fastapi import APIRouter
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.graph.plan import make_plan
from microcrew.records.codec import valid_unicode
from microcrew.records.events import FellBack, ModelStarted, Retrying, TextDelta
from microcrew.records.messages import Message
from microcrew.runtime.inputs import as_messages, shortened
from microcrew.serve.job import Job
from microcrew.serve.service import Order, Service

# A front end sends no id, only the history. So a question names its run, in a line that Markdown does not show.
_MARK = re.compile(r"\s*\[//\]: # \(run (\w+) question (\w+)\)\s*$")


class Part(BaseModel):
    type: str
    text: str = ""


class ChatMessage(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        parts = self.content if isinstance(self.content, list) else [Part(type="text", text=self.content or "")]
        return valid_unicode("\n".join(part.text for part in parts if part.text))


class Completion(BaseModel):
    """Other fields are ignored: the crew has its own models, settings and tools."""

    messages: list[ChatMessage] = Field(min_length=1)
    stream: bool | None = False
    stream_options: dict[str, Any] | None = None


def chat_routes(service: Service) -> APIRouter:
    routes, born = APIRouter(prefix="/v1", tags=["chat completions"]), int(time.time())

    @routes.get("/models")
    async def models() -> dict[str, Any]:
        model = {"id": service.crew.name, "object": "model", "created": born, "owned_by": "microcrew"}
        return {"object": "list", "data": [model]}

    @routes.post("/chat/completions")
    async def complete(body: Completion) -> Any:
        """Run the crew on the user's latest message, with the rest as its history."""
        job = await service.start(None, lambda: _order(service, body.messages), deltas=bool(body.stream))
        head = {"id": f"chatcmpl-{job.run_id}", "created": int(time.time()), "model": service.crew.name}
        if body.stream:
            with_usage = bool((body.stream_options or {}).get("include_usage"))
            return event_stream(_chunks(job, head, _speakers(service.crew), with_usage))
        await job.finished()
        choice = {"index": 0, "message": {"role": "assistant", "content": _content(job)}, "finish_reason": "stop"}
        return head | {"object": "chat.completion", "choices": [choice], "usage": _usage(job)}

    return routes


def event_stream(frames: AsyncIterator[str | None]) -> StreamingResponse:
    """Server-sent events, with a comment for each None."""
    lines = (f"{frame or ': working'}\n\n" async for frame in frames)
    return StreamingResponse(lines, 200, {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}, "text/event-stream")


def as_turns(messages: list[ChatMessage]) -> tuple[Message, ...]:
    """A history as a session would keep it. A caller's instructions lead it, but never replace a backstory."""
    rules, said, pairs = [], list[str](), []
    for message in messages:
        if message.role in ("system", "developer"):
            rules.append(message.text)
        elif message.role != "assistant":
            said.append(message.text)
        elif message.text:
            pairs.append((shortened("\n\n".join(said)), shortened(_MARK.sub("", message.text))))
            said = []
    turns = (Message("user", shortened("\n\n".join(filter(None, rules)))), *as_messages(pairs))
    return tuple(turn for turn in turns if turn.content)


def _order(service: Service, messages: list[ChatMessage]) -> Order:
    start = max((n + 1 for n, message in enumerate(messages) if message.role == "assistant"), default=0)
    latest = [message for message in messages[start:] if message.role == "user"]
    if any(isinstance(part, Part) and part.type != "text" for message in latest[-1:] for part in message.content or ()):
        raise HTTPException(422, "A crew reads only text. Send the message without its images, audio or files.")
    if not (text := "\n\n".join(message.text for message in latest if message.text)):
        raise HTTPException(422, "There is nothing to answer. End `messages` with some text from the user.")
    mark = _MARK.search(messages[start - 1].text) if start else None
    if mark and (job := service.find(mark[1])) and any(question.id == mark[2] for question in job.questions):
        return Order(run_id=job.run_id, answers={mark[2]: latest[-1].text})
    return Order(text, turns=as_turns(messages))


def _content(job: Job) -> str:
    return job.response() + "".join(f"\n\n[//]: # (run {job.run_id} question {q.id})" for q in job.questions[:1])


def _usage(job: Job) -> dict[str, Any] | None:
    if not job.end or (usage := job.end.usage).total_tokens is None:
        return None
    counts = usage.input_tokens, usage.output_tokens, usage.total_tokens
    return dict(zip(("prompt_tokens", "completion_tokens", "total_tokens"), counts, strict=True))


def _speakers(crew: Crew) -> list[tuple[str]]:
    """The paths of the agents whose words are the crew's answer: the last one, or the last of a router's branches."""
    last = [plan for plan in make_plan(crew).members.values() if not plan.targets]
    if last[1:] and not all(any(whens for _, whens in plan.after) for plan in last):
        return []
    return [(p.name,) for p in last if isinstance(p.node, Agent) and not (p.node.tools or p.node.output)]


async def _pieces(job: Job, speakers: list[tuple[str]]) -> AsyncIterator[str | None]:
    """The answer as it is written. What was sent can't be taken back, so a reply that starts again must catch up."""
    sent = reply = ""
    async for event in job.follow():
        if event is None:
            yield None
        elif event.path in speakers and isinstance(event, ModelStarted | Retrying | FellBack):
            reply = ""
        elif event.path in speakers and isinstance(event, TextDelta):
            speakers, reply = [(str(event.node),)], reply + event.text
            # A tag at the start may open the model's reasoning, which is no part of the answer.
            if (text := reply.strip()).startswith(sent) and text != sent and not text.startswith("<"):
                yield text.removeprefix(sent)
                sent = text
    answer = _content(job)
    if answer != sent:
        yield answer.removeprefix(sent) if answer.startswith(sent) else f"\n\n{answer}"


async def _chunks(
    job: Job, head: dict[str, Any], speakers: list[tuple[str]], with_usage: bool
) -> AsyncIterator[str | None]:
    def chunk(delta: dict[str, str], finish: str | None = None, **fields: Any) -> str:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return f"data: {json.dumps(head | {'object': 'chat.completion.chunk', 'choices': choices} | fields)}"

    yield chunk({"role": "assistant", "content": ""})
    try:
        async for piece in _pieces(job, speakers):
            yield piece and chunk({"content": piece})
    except HTTPException as error:
        yield f"data: {json.dumps({'error': {'message': error.detail}})}"
        return
    yield chunk({}, "stop")
    if with_usage:
        yield chunk({}, choices=[], usage=_usage(job))
    yield "data: [DONE]"
