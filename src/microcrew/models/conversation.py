"""Saying a conversation in another way, for services that refuse it as it is. No message is changed needlessly."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from microcrew.models import changes
from microcrew.models.changes import Change
from microcrew.records.attachment import Attachment
from microcrew.records.messages import Message, ModelRequest

_AFTER_RESULTS = Message("assistant", "I have the results.")


def rewritten(request: ModelRequest, needed: Collection[Change], stale: Collection[str]) -> Sequence[Message]:
    """A request's messages, with those of the changes that concern them."""
    messages: Sequence[Message] = request.messages
    if changes.UNSIGNED in needed:
        messages = [_unsigned(message) for message in messages]
    elif stale:
        messages = [_unsigned(message) if signature(message) in stale else message for message in messages]
    if changes.CALLS_AS_TEXT in needed and not request.tools:
        messages = [_told(message) for message in messages]
    if changes.SHORT_IDS in needed:
        messages = [_with_short_ids(message) for message in messages]
    if changes.NO_SYSTEM in needed:
        messages = alternating(replace(m, role="user") if m.role == "system" else m for m in messages)
    return messages


def signature(message: Message) -> str:
    """All that a service sent with a message and wants back, or "" if it sent nothing."""
    return repr([message.opaque, *(call.opaque for call in message.tool_calls)]) if message.issuer else ""


def _unsigned(message: Message) -> Message:
    return replace(message, issuer="") if message.issuer else message


def _told(message: Message) -> Message:
    if message.role == "tool":
        return Message("user", f"{message.name} gave: {message.content}", attachments=message.attachments)
    if not message.tool_calls:
        return message
    told = [f"I called {c.name} with {json.dumps(c.arguments, ensure_ascii=False)}." for c in message.tool_calls]
    return Message("assistant", "\n".join([message.content, *told]).strip())


def _with_short_ids(message: Message) -> Message:
    def short(id: str) -> str:
        if not id or (len(id) == 9 and id.isascii() and id.isalnum()):
            return id
        return hashlib.sha256(id.encode()).hexdigest()[:9]

    calls = tuple(replace(call, id=short(call.id)) for call in message.tool_calls)
    return replace(message, tool_calls=calls, tool_call_id=short(message.tool_call_id))


def alternating(messages: Iterable[Message]) -> tuple[Message, ...]:
    """The order that many chat templates insist on: no role speaks twice running, nor the user after a tool."""
    ordered: list[Message] = []
    for message in messages:
        last = ordered[-1] if ordered else None
        if last and last.role == message.role != "tool":
            content = "\n\n".join(filter(None, (last.content, message.content)))
            ordered[-1] = replace(message, content=content, attachments=last.attachments + message.attachments)
        elif last and last.role == "tool" and message.role == "user":
            ordered += [_AFTER_RESULTS, message]
        else:
            ordered.append(message)
    return tuple(ordered)


def attachments_after_results(messages: Sequence[Message]) -> list[Message]:
    """For a format whose results hold only text: their attachments follow them, in a message from the user."""
    moved: list[Message] = []
    waiting: list[Attachment] = []
    for position, message in enumerate(messages, 1):
        if message.role == "tool" and message.attachments:
            waiting += message.attachments
            message = replace(message, attachments=())
        moved.append(message)
        if waiting and (position == len(messages) or messages[position].role != "tool"):
            named = ", ".join(map(str, waiting))
            moved.append(Message("user", f"The tools returned {named}.", attachments=tuple(waiting)))
            waiting = []
    return moved
