"""Wire formats: what each module here provides, and what they all share.

In an encoded request, a key whose value is None is left out.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol
from weakref import ref

from microcrew.models import changes
from microcrew.models.account import Account
from microcrew.models.changes import Change
from microcrew.models.providers import Provider
from microcrew.records.attachment import Attachment
from microcrew.records.messages import Message, ToolCall, ToolSpec
from microcrew.records.usage import Usage

to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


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


class Json(str):
    """A value of a request's body that is JSON already."""


def json_list(items: Iterable[str]) -> Json:
    return Json(f"[{','.join(items)}]")


class Encoded:
    """Messages as JSON. Each round of an agent sends all its earlier messages again, and they are encoded once."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[ref[Message], Collection[Change], list[str]]] = {}

    def items(self, message: Message, prompt: Prompt, encode: Callable[[Message, Prompt], list[Any]]) -> list[str]:
        """The JSON of each item that `encode` makes of a message."""
        key, known = id(message), self._known
        if key in known and known[key][1] == prompt.changes:
            return known[key][2]
        items = [to_json(item) for item in encode(message, prompt)]
        if len(prompt.messages) > 2:  # most conversations end with their first request
            known[key] = (ref(message, lambda _: known.pop(key, None)), prompt.changes, items)
        return items

    def all(self, messages: Iterable[Message], prompt: Prompt, encode: Callable[[Message, Prompt], list[Any]]) -> Json:
        return json_list(item for message in messages for item in self.items(message, prompt, encode))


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
