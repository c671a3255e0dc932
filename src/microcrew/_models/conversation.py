"""Saying a conversation in a way that a given model takes: with tools as text, or with PDFs as pages."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from typing import Any, Protocol

from microcrew import _sync
from microcrew._attachments import Attachment
from microcrew._messages import (
    BYTES_A_TOKEN,
    Message,
    ModelRequest,
    Reply,
    size,
    size_of,
    size_of_pictures,
)
from microcrew._models.formats import alternating

# Tools for models that have none: the tools go into the prompt, and calls come back as tags in the reply's text.

_TAG_RULES = """To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>
Its result comes back in <tool_response>. When the task is done, or no tool fits it, answer in plain text."""


class Send(Protocol):
    """Sends one request, with `extra` in its body. With `tokens`, it is not streamed, and its tokens join that list."""

    def __call__(self, call: ModelRequest, extra: dict[str, Any], /, tokens: Any = None) -> Awaitable[Reply]: ...


async def by_text_protocol(call: ModelRequest, send: Send) -> Reply:
    """One turn of a conversation with tools."""
    return await send(as_text_protocol(call), {"stop": ["<tool_response>"]})


def as_text_protocol(call: ModelRequest) -> ModelRequest:
    """The same request, with tools, calls and results written into plain messages."""
    return replace(call, messages=alternating(_tagged(call)), tools=())


def _tagged(call: ModelRequest) -> Iterable[Message]:
    yield from (message for message in call.messages if message.role == "system")
    if call.tools:
        schemas = "\n".join(_json(vars(tool)) for tool in call.tools)
        yield Message("system", f"<tools>\n{schemas}\n</tools>\n{_TAG_RULES}")
    for message in call.messages:
        if message.role == "tool":
            text = re.sub(r"<(?=\s*/?\s*tool_(?:response|call))", "&lt;", message.content, flags=re.IGNORECASE)
            yield Message("user", f"<tool_response>\n{text}\n</tool_response>", attachments=message.attachments)
        elif message.role != "system":
            calls = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            lines = [message.content, *(f"<tool_call>{text}</tool_call>" for text in calls)]
            yield Message(message.role, "\n".join(filter(None, lines)), attachments=message.attachments)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


# Pictures and PDFs in a request: what they weigh, and a PDF's pages for a service that takes no PDF.


def attached(request: ModelRequest) -> list[Attachment]:
    return [attachment for message in request.messages for attachment in message.attachments]


class AttachmentSupport:
    """Which PDFs one model gets as text."""

    def __init__(self, reads_pdfs: bool) -> None:
        self._reads_pdfs = reads_pdfs
        self._refused: set[str] = set()

    def refuse(self, request: ModelRequest) -> bool:
        """Send this request's PDFs as text from now on. False if that changes nothing."""
        whole = {attachment.digest for attachment in attached(request) if attachment.is_pdf} - self._refused
        self._refused |= whole
        return self._reads_pdfs and bool(whole)

    async def readable(self, request: ModelRequest, sees: bool) -> ModelRequest:
        """The request, with its pictures and PDFs in a form that the service takes."""
        messages, task = list(request.messages), request.task
        for position, message in enumerate(messages):
            if not message.attachments:
                continue
            text, attachments = await self._unpacked(message, sees)
            if attachments and message.role == "tool" and not sees:
                text, attachments = f"{text}\n\n[The pictures are left out, since you can't see them.]", ()
            messages[position] = replace(message, content=message.content + text, attachments=attachments)
            if task and task.position == position:
                task = replace(task, text=task.text + text)
        return replace(request, messages=tuple(messages), task=task)

    def _as_text(self, attachment: Attachment) -> bool:
        return attachment.is_pdf and (not self._reads_pdfs or attachment.digest in self._refused)

    async def _unpacked(self, message: Message, sees: bool) -> tuple[str, tuple[Attachment, ...]]:
        from microcrew._pages import for_model

        texts: list[str] = []
        attachments: list[Attachment] = []
        for attachment in message.attachments:
            if not attachment.is_pdf or self._as_text(attachment):
                text, scans = await _sync.call(for_model, attachment, sees)
                texts.append(text)
                attachments += scans
            else:
                attachments.append(attachment)
        return "".join(texts), tuple(attachments)


def largest_part(request: ModelRequest, cap: int | None) -> str:
    """What to shrink, for an error's message."""
    names = {"system": "the backstory", "user": "the task with its context", "assistant": "an earlier reply"}
    parts = [(cap or 0, "max_tokens"), (size((), request.tools) // BYTES_A_TOKEN, "the tools' descriptions")]
    for message in request.messages:
        name = names.get(message.role, f"the result of {message.name}")
        pictures = size_of_pictures(message)
        parts.append(((size_of(message) - pictures) // BYTES_A_TOKEN, name))
        parts.append((pictures // BYTES_A_TOKEN, f"what is attached to {name}"))
    tokens, name = max(parts)
    return f"Of about {sum(count for count, _ in parts):,} tokens, the largest part is {name} (about {tokens:,})."
