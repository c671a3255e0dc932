"""Wire formats: what each module here provides, and what they all share.

In an encoded request, a key whose value is None is left out, and a value in bytes is JSON already.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from microcrew.models import changes
from microcrew.models.account import Account
from microcrew.models.changes import Change
from microcrew.models.providers import Provider
from microcrew.records.attachment import Attachment
from microcrew.records.messages import Message, ToolCall, ToolSpec
from microcrew.records.usage import Usage

_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"))


@dataclass(slots=True)
class Encoded:
    """What one agent has sent so far. Each round sends it all again, and only the new messages are encoded."""

    messages: Sequence[Message] = ()
    changes: Collection[Change] = ()
    items: Sequence[bytes] = ()


@dataclass(slots=True)
class Prompt:
    """All that goes into one request, in terms of no format."""

    provider: Provider
    model: str
    issuer: str  # only a message that it issued may go back with its opaque fields
    messages: Sequence[Message]
    tools: Sequence[ToolSpec]
    schema: dict[str, Any] | None
    temperature: float | None
    reasoning: str | None
    max_tokens: int | None
    stop: list[str] | None
    stream: bool
    changes: Collection[Change]
    account: Account
    encoded: Encoded

    def items(self, encode: Callable[[Sequence[Message], Prompt], Iterable[Any]]) -> list[bytes]:
        """The JSON of each item that `encode` makes of the messages. It gets them in parts, cut before a reply."""
        sent = self.encoded
        new = self.messages[len(sent.messages) :]
        goes_on = new and new[0].role == "assistant" and sent.changes == self.changes
        if not (goes_on and self.messages[: len(sent.messages)] == sent.messages):
            sent.items, new = (), self.messages
        items = [*sent.items, *map(to_json, encode(new, self))]
        sent.messages, sent.changes, sent.items = self.messages, self.changes, items
        return items

    def parameters(self, tool: ToolSpec) -> dict[str, Any]:
        """A tool's schema. Some services refuse an empty list of required arguments, and others insist on one."""
        if tool.parameters.get("required"):
            return tool.parameters
        if changes.EMPTY_REQUIRED in self.changes:
            return tool.parameters | {"required": []}
        if changes.NO_EMPTY_REQUIRED in self.changes:
            return {key: value for key, value in tool.parameters.items() if key != "required"}
        return tool.parameters

    def function(self, tool: ToolSpec) -> dict[str, Any]:
        return {"name": tool.name, "description": tool.description, "parameters": self.parameters(tool)}

    def kept(self, message: Message) -> Any:
        """What the service sent with a message, if it is this model's to see."""
        return message.opaque if message.issuer == self.issuer else None


@dataclass(slots=True)
class Decoded:
    """All that is read from one reply, in terms of no format."""

    text: str
    calls: Sequence[ToolCall]
    reasoning: str
    ending: Any  # the service's own word for why it stopped
    usage: Usage
    cache_writes: int | None = None
    opaque: Any = None


class Stream(Protocol):
    """Adds the pieces of a streamed reply up to the body that a whole one has."""

    ended: Any  # true once the last piece that matters has come

    def feed(self, piece: dict[str, Any]) -> str:
        """Take a piece, and give the text of the answer in it."""

    def body(self) -> dict[str, Any]: ...


class Format(Protocol):
    Stream: Callable[[], Stream]

    def encode(self, prompt: Prompt) -> dict[str, Any]: ...

    def decode(self, body: dict[str, Any]) -> Decoded: ...


def to_json(value: Any) -> bytes:
    return _ENCODER.encode(value).encode(errors="replace")


def json_list(items: Iterable[bytes]) -> bytes:
    return b"[%s]" % b",".join(items)


def parts(message: Message, text_type: str, encode: Callable[[Attachment], dict[str, Any]]) -> list[dict[str, Any]]:
    """A message's text and attachments. Where there are several, each comes under the name that the text gives it."""
    found = [{"type": text_type, "text": message.content}] if message.content.strip() else []
    for attachment in message.attachments:
        if len(message.attachments) > 1:
            found.append({"type": text_type, "text": str(attachment)})
        found.append(encode(attachment))
    return found


def in_order(kept: Any, call_type: str, calls: list[dict[str, Any]], text: list[dict[str, Any]]) -> list[Any]:
    """A turn's items in the order in which the service sent them, with its calls as they were run."""
    kept = kept or []
    if sum(item.get("type") == call_type for item in kept) == len(calls) > 0:
        remaining = iter(calls)
        return [next(remaining) if item.get("type") == call_type else item for item in kept]
    # The calls were written in its text, or only its reasoning was stored.
    return [*(item for item in kept if item.get("type") not in (call_type, "text", "message")), *text, *calls]


def count(holder: Any, *path: str) -> int | None:
    """The number of tokens at a path in a reply's usage, if there is one."""
    for key in path:
        holder = holder.get(key) if isinstance(holder, dict) else None
    return holder if type(holder) is int and holder >= 0 else None
