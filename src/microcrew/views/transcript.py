"""What one node was sent, said and did, as blocks of text in order."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from microcrew.models import local
from microcrew.models.providers import LOCAL
from microcrew.models.text_protocol import as_text_protocol
from microcrew.records import events
from microcrew.records.attachment import Attachment
from microcrew.records.messages import Message, ModelRequest, Reply
from microcrew.records.values import as_text, clip
from microcrew.views.timeline import Row
from microcrew.views.values import readable
from microcrew.views.words import count, dotted, spent, trouble

MAX_MESSAGES = 6  # of one request that show without a click
MAX_DATA = 20_000  # characters of a value that is not text, such as a map's list


class Block(NamedTuple):
    """`kind` is its colour, or `request` for a heading. One with others `inside` is folded."""

    title: str
    text: str = ""
    kind: str = "plain"
    attachments: Sequence[Attachment] = ()
    inside: Sequence[Block] = ()


def value_block(title: str, value: Any, kind: str = "plain") -> Block:
    text, attachments = readable(value, indent=2)
    return Block(title, text if isinstance(value, str) else clip(text, MAX_DATA), kind, attachments)


def transcript(row: Row) -> Iterator[Block]:
    own, is_agent = row.own, row.kind == "agent"
    replies = [event.reply for event in own if isinstance(event, events.ModelFinished)]
    call = sent = ModelRequest((), ())
    requests, reply = 0, Reply(Message("assistant"))
    for event in own:
        match event:
            case events.ModelStarted():
                before = replace(sent, messages=(*sent.messages, reply.message))
                if not is_agent and event.messages and event.messages[0].role != "assistant":
                    call = before = ModelRequest((), ())  # it does not go on from the last reply
                call = ModelRequest(event.path, call.messages + event.messages, event.tools, event.schema)
                reply = replies[requests] if requests < len(replies) else reply
                sent = _as_sent(call, reply)
                requests += 1
                yield from _request(
                    requests, dotted(event.model, "" if sent == call else "text protocol"), sent, before
                )
            case events.ModelFinished():
                if event.reply.message.reasoning:
                    yield Block("reasoning", event.reply.message.reasoning)
                title = dotted(_marked("reply", event.reused), spent(event.reply.usage))
                yield Block(title, _said(event.reply.message), "model")
                if event.reply.problem:
                    yield Block("unusable reply", event.reply.problem, "wait")
            case events.ToolStarted():
                yield value_block(f"call: {event.name}", event.arguments, "tool")
            case events.ToolFinished():
                outcome, kind = ("failed", "failed") if event.failed else ("result", "tool")
                title = _marked(f"{outcome}: {event.name}", event.reused)
                yield Block(title, event.result, kind, event.attachments)
            case events.StepFinished() if is_agent:
                yield Block(_marked("check", event.reused), "The answer was checked.", "tool")
            case events.Asked():
                yield Block("question", event.question.text, "person")
            case events.RoundFinished():
                yield Block(f"round {event.round}", f"The condition was {'met' if event.satisfied else 'not met'}.")
            case events.NodeFinished():
                if event.error:
                    yield Block("error" if event.status == "failed" else event.status, event.error, event.status)
                is_the_reply = isinstance(event.output, str) and event.output == reply.message.content
                if event.output is not None and not is_the_reply:
                    yield value_block("output", event.output, "done")
            case events.Notice():
                yield Block("notice", event.text, "wait")
            case _ if trouble(event):
                yield Block(event.kind.replace("_", " "), trouble(event), "wait")


def _as_sent(call: ModelRequest, reply: Reply) -> ModelRequest:
    if not reply.by_text:
        return call
    return local.as_sent(call) if reply.model.split(":")[0] == LOCAL.name else as_text_protocol(call)


def _request(number: int, facts: str, call: ModelRequest, before: ModelRequest) -> Iterator[Block]:
    """What a request adds to the conversation so far, so that the page grows only linearly with it."""
    known = 0
    for new, old in zip(call.messages, before.messages, strict=False):
        if new is not old and (new.role, _said(new)) != (old.role, _said(old)):
            break
        known += 1
    begins = f"begins with the first {count(known, 'message')} above" if known else ""
    yield Block(f"Request {number}", dotted(facts, begins), "request")
    if call.tools and call.tools != before.tools:
        names = ", ".join(tool.name for tool in call.tools)
        yield Block(f"Tools offered: {names}", inside=[value_block("schemas", call.tools)])
    blocks = [Block(new.role, _said(new), attachments=new.attachments) for new in call.messages[known:]]
    if len(blocks) > MAX_MESSAGES:
        blocks[:-1] = [Block(f"{len(blocks) - 1} earlier messages", inside=blocks[:-1])]
    yield from blocks


def _said(message: Message) -> str:
    calls = (f"{call.name}({as_text(call.arguments)})" for call in message.tool_calls)
    return "\n".join(filter(None, [message.content, *calls]))


def _marked(title: str, reused: bool) -> str:
    return dotted(title, "reused") if reused else title
