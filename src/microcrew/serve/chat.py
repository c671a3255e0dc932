"""A crew as a chat model, for any front end that speaks chat completions."""

from __future__ import annotations

import asyncio
import functools
import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fastapi import APIRouter
from sse_starlette import ServerSentEvent
from starlette.exceptions import HTTPException

from microcrew._attachments import Attachment
from microcrew._messages import NodePath
from microcrew.agent import Agent
from microcrew.crew import Crew
from microcrew.errors import GraphError, RunError
from microcrew.events import Event, FellBack, ModelStarted, Retrying, TextDelta
from microcrew.serve.dispatch import Caller, RunRequest, Submission, as_answer, digest
from microcrew.serve.guard import KnownCaller
from microcrew.serve.registry import ServedRun, event_stream, frame
from microcrew.serve.schemas import ChatMessage, Completion, Part, decode_attachments
from microcrew.serve.service import Service

# A front end sends no id, only the history. So a question names its run, in a line that Markdown does not show.
_MARK = re.compile(r"\s*\[//\]: # \(run (\w+) question (\w+)\)\s*$")

# What front ends ask for themselves: titles, tags, follow-ups, search queries, completions, emojis and merged answers.
# Each quotes the chat, so a crew that got it would do what the chat asks for once more.
_CHORE = re.compile(
    r"</chat_history>"
    r"|\A\s*### Task:\s+(You are an autocompletion|(Generate|Suggest|Analyze)\b[^\n]*\b(chat history|conversation))"
    r"|\A\s*(Please )?(Create|Generate|Provide|Write) a concise\b[^\n]*\btitle\b[^\n]*\b(chat|conversation|prompt)"
    r"|\A\s*(Your task is to reflect the speaker's|You have been provided with a set of responses from)"
    r"|\A(Query: )?History:\n(USER|ASSISTANT|SYSTEM): "
)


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
        messages, content = body.messages, body.model_dump(include={"messages", "user"})
        start = _start_of_latest(messages)
        if not start and _CHORE.search(messages[-1].text):
            run = await _do_chore(service.crew, messages)
        else:
            # A history that names a question can answer it only once, so the same again is always a repeat.
            key = digest(content) if start and _MARK.search(messages[start - 1].text) else None
            decide = functools.partial(_run_request, service, caller, body)
            submission = Submission(decide, content, deltas=bool(body.stream), is_message=True, key=key)
            run = await service.start(caller, submission)

        async def remember(reply: str) -> str:
            said = [*messages, ChatMessage(role="assistant", content=reply)]
            await service.set_mark(caller, _mark_of(said, body.user), run)
            return reply

        head = {"id": f"chatcmpl-{run.run_id}", "created": int(time.time()), "model": service.crew.name}
        if body.stream:
            with_usage = bool((body.stream_options or {}).get("include_usage"))
            return event_stream(_chunks(run, head, streamed_agents(service.crew), with_usage, remember))
        await run.finished()
        message = {"role": "assistant", "content": await remember(_content(run))}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        return head | {"object": "chat.completion", "choices": [choice], "usage": _usage(run)}

    return routes


async def _do_chore(crew: Crew, messages: list[ChatMessage]) -> ServedRun:
    """The crew's model answers alone, with no tool, step or store."""
    llms = [plan.llm for plan in crew.prepare_run().plan.walk() if plan.node.uses_model]
    if not llms:
        raise HTTPException(422, "This crew has no model to write titles or tags with. Give the front end another.")
    run = ServedRun(uuid.uuid4().hex, None)
    with Crew(llm=llms[0], budget=crew.budget, verbose=False, on_event=run.add) as alone:
        Agent("Assistant", "", "{message}")
    with suppress(RunError):  # Its last event has the error.
        await alone.arun("\n\n".join(message.text for message in messages))
    return replace(run, status=run.end.status if run.end else "failed")


def _start_of_latest(messages: list[ChatMessage]) -> int:
    return max((place + 1 for place, message in enumerate(messages) if message.role == "assistant"), default=0)


def _mark_of(messages: list[ChatMessage], user: Any) -> str:
    said = [(one.role, one.text.strip(), [part for part in one.parts if part.type != "text"]) for one in messages]
    return digest(said, user)


def as_history(messages: list[ChatMessage]) -> list[dict[str, Any]]:
    """A caller's instructions lead the history, but never replace a backstory."""
    rules = [message.text for message in messages if message.role in ("system", "developer")]
    history: list[dict[str, Any]] = [{"role": "user", "content": "\n\n".join(filter(None, rules))}]
    for message in messages[: _start_of_latest(messages)]:
        if message.role == "assistant":
            history.append({"role": "assistant", "content": _MARK.sub("", message.text)})
        elif message.role not in ("system", "developer"):
            history.append({"role": "user", "content": _said([message], is_latest=False)})
    return [message for message in history if message["content"]]


async def _run_request(service: Service, caller: Caller, body: Completion) -> RunRequest:
    messages, start = body.messages, _start_of_latest(body.messages)
    latest = [message for message in messages[start:] if message.role == "user"]
    said = await asyncio.to_thread(_said, latest, is_latest=True)
    if not said:
        raise HTTPException(422, "There is nothing to answer. End `messages` with some text from the user.")
    mark = _MARK.search(messages[start - 1].text) if start else None
    run = await service.registry.find(mark[1]) if mark else None
    if mark and run and caller.owns(run) and any(question.id == mark[2] for question in run.questions):
        return RunRequest(earlier=run, answers={mark[2]: as_answer(latest[-1].text if isinstance(said, str) else said)})
    request = RunRequest({"message": said}, history=await asyncio.to_thread(as_history, messages))
    is_plain = len(latest) == len(messages) - start  # A session would not have new instructions.
    return await service.after_history(caller, _mark_of(messages[:start], body.user) if is_plain else "", request)


def _said(messages: list[ChatMessage], is_latest: bool) -> str | list[Any]:
    """Only the very last message is refused for an attachment, since a front end goes on sending one that was."""
    text, found = "\n\n".join(message.text for message in messages if message.text), []
    for message in messages:
        for part in (part for part in message.parts if part.type != "text"):
            try:
                found.append(_attachment(part))
            except (HTTPException, GraphError):
                if is_latest and message is messages[-1]:
                    raise
    return [text, *found] if found else text


def _attachment(part: Part) -> Attachment:
    """An address is never fetched, or a caller could have the service read what only it can reach."""
    given = part.image_url or part.file or {}
    url = given if isinstance(given, str) else given.get("url") or given.get("file_data")
    attachment = decode_attachments(url)
    if not isinstance(attachment, Attachment):
        advice = "A crew reads only text, and pictures and PDFs that come as base64 data URLs. Send those alone."
        raise HTTPException(422, advice)
    return attachment


def _content(run: ServedRun) -> str:
    return run.response() + "".join(f"\n\n[//]: # (run {run.run_id} question {q.id})" for q in run.questions[:1])


def _usage(run: ServedRun) -> dict[str, Any] | None:
    if not run.end or run.end.usage.total_tokens is None:
        return None
    usage = run.end.usage
    return {
        "prompt_tokens": usage.input_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "cost": usage.cost,
    }


async def _chunks(
    run: ServedRun,
    head: dict[str, Any],
    agents: list[NodePath],
    with_usage: bool,
    remember: Callable[[str], Awaitable[str]],
) -> AsyncIterator[ServerSentEvent]:
    def chunk(delta: dict[str, str], finish: str | None = None, **fields: Any) -> ServerSentEvent:
        choices = [{"index": 0, "delta": delta, "finish_reason": finish}]
        return frame(head | {"object": "chat.completion.chunk", "choices": choices} | fields)

    yield chunk({"role": "assistant", "content": ""})
    answer = Answer(agents)
    async for event in run.follow():
        if piece := answer.add(event):
            yield chunk({"content": piece})
    try:
        if piece := answer.rest(await remember(_content(run))):
            yield chunk({"content": piece})
    except HTTPException as error:
        yield frame({"error": {"message": error.detail}})
        return
    yield chunk({}, "stop")
    if with_usage:
        yield chunk({}, choices=[], usage=_usage(run))
    yield frame("[DONE]")


# A crew's answer word by word, out of its run's events.


def streamed_agents(crew: Crew) -> list[NodePath]:
    """The paths of the agents whose words are the crew's answer: the last one, or the last of a router's branches."""
    last = [plan for plan in crew.prepare_run().plan.members.values() if not plan.targets]
    are_branches = all(any(whens for _, whens in plan.after) for plan in last)
    if len(last) > 1 and not are_branches:
        return []
    return [(plan.name,) for plan in last if isinstance(plan.node, Agent) and _can_stream(plan.node)]


def _can_stream(agent: Agent[object]) -> bool:
    return not (agent.tools or agent.output or agent.check)


class Answer:
    """What was sent can't be taken back, so a reply that starts again must catch up first."""

    def __init__(self, agents: list[NodePath]) -> None:
        self._agents = agents
        self._sent = self._reply = ""

    def add(self, event: Event) -> str:
        """What there is to send now, if anything."""
        if event.path not in self._agents:
            return ""
        if isinstance(event, ModelStarted | Retrying | FellBack):
            self._reply = ""
        elif isinstance(event, TextDelta):
            self._agents = [event.path]
            self._reply += event.text
        text = self._reply.strip()
        if text.startswith("<") or not text.startswith(self._sent):  # a tag may open the model's reasoning
            return ""
        piece, self._sent = text.removeprefix(self._sent), text
        return piece

    def rest(self, whole: str) -> str:
        """What is left to send, now that the whole answer is known."""
        return whole.removeprefix(self._sent) if whole.startswith(self._sent) else f"\n\n{whole}"
