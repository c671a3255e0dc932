"""Making a request fit, by cutting the tool results in it. The user's own words and pictures are never cut."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

from microcrew.models.attachments import PICTURE_TOKENS, pictures_in
from microcrew.records.calls import Path
from microcrew.records.messages import Message, ModelRequest, ToolSpec
from microcrew.records.values import clip

SHORTEST = 200  # characters that are left of a result
BYTES_A_TOKEN = 4


def size(messages: Iterable[Message], tools: Iterable[ToolSpec]) -> int:
    """About how many bytes a prompt is. A picture counts as the text that costs as much."""
    return sum(map(_size, messages)) + len(repr(tools))


def _size(message: Message) -> int:
    text = message.content if message.content.isascii() else message.content.encode(errors="replace")
    return len(text) + sum(len(repr(call.arguments)) for call in message.tool_calls) + _size_of_pictures(message)


def _size_of_pictures(message: Message) -> int:
    return pictures_in(message.attachments) * PICTURE_TOKENS * BYTES_A_TOKEN


class Cuts:
    """What one model was found to have no room for. A result stays cut, so that later turns fit at once."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Path, str], int] = {}  # how many characters of a result
        self._without_attachments: set[tuple[Path, str]] = set()

    def apply(self, request: ModelRequest) -> ModelRequest:
        if not (self._kept or self._without_attachments):
            return request
        return replace(request, messages=tuple(self._as_cut(request.path, message) for message in request.messages))

    def _as_cut(self, path: Path, message: Message) -> Message:
        result = (path, message.tool_call_id)
        if result in self._kept:
            message = replace(message, content=clip(message.content, self._kept[result]))
        if result in self._without_attachments and message.attachments:
            note = f"[cut for lack of room: {', '.join(map(str, message.attachments))}]"
            message = replace(message, content=f"{message.content}\n{note}", attachments=())
        return message

    def cut(self, request: ModelRequest, sizes: tuple[int, int] | None, cap: int | None, attempt: int) -> str:
        """Cut results, oldest first, by what the limit and the request's size call for. Says what was cut."""
        if sizes and (cap or 0) >= sizes[0]:
            return ""
        share = 0.9 * sizes[0] / sizes[1] if sizes and sizes[0] else 0.6
        left = int(size(self.apply(request).messages, request.tools) * (1 - share**attempt))
        characters = attachments = 0
        for message in (message for message in request.messages if message.role == "tool"):
            result = (request.path, message.tool_call_id)
            if left > 0 and message.attachments and result not in self._without_attachments:
                self._without_attachments.add(result)
                attachments += len(message.attachments)
                left -= _size_of_pictures(message)
            length = self._kept.get(result, len(message.content))
            if left > 0 and length > 2 * SHORTEST:
                self._kept[result] = max(SHORTEST, length - max(left, SHORTEST))
                characters += length - self._kept[result]
                left -= length - self._kept[result]
        amounts = {"characters": characters, "attachments": attachments}
        return " and ".join(f"{amount:,} {unit}" for unit, amount in amounts.items() if amount)


def largest_part(request: ModelRequest, cap: int | None) -> str:
    """What to shrink, for an error's message."""
    names = {"system": "the backstory", "user": "the task with its context", "assistant": "an earlier reply"}
    parts = [(cap or 0, "max_tokens"), (size((), request.tools) // BYTES_A_TOKEN, "the tools' descriptions")]
    for message in request.messages:
        name = names.get(message.role, f"the result of {message.name}")
        pictures = _size_of_pictures(message)
        parts.append(((_size(message) - pictures) // BYTES_A_TOKEN, name))
        parts.append((pictures // BYTES_A_TOKEN, f"what is attached to {name}"))
    tokens, name = max(parts)
    return f"Of about {sum(count for count, _ in parts):,} tokens, the largest part is {name} (about {tokens:,})."
