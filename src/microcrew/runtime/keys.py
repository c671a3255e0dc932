"""What makes two calls the same call: the node's place, the request, and how often the node has made it before."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from microcrew.engine.calls import Call
from microcrew.records.calls import Path
from microcrew.records.digests import GrowingDigest, digest, encode
from microcrew.records.messages import Message, ModelRequest
from microcrew.runtime.content import Objects

# Format 1 knew a map's item by its number, and a step by its bytecode.
KEY_FORMAT = 2


class Key(NamedTuple):
    name: str
    old_name: str = ""  # in format 1, for a run that began with that

    @property
    def question_id(self) -> str:
        return digest(self.old_name or self.name)[:12]


class RunKeys:
    """The keys of one run. `identity` gives all about a model setting that belongs in a key."""

    def __init__(self, identity: Callable[[Any], str], objects: Objects, key_format: int) -> None:
        self.identity, self.objects, self.key_format = identity, objects, key_format
        self.code: dict[tuple[int, int], tuple[Any, str]] = {}  # by the function's id, and the format
        self.shared: dict[tuple[Path, str], tuple[Any, str]] = {}  # the keyword arguments of a map's latest item


class NodeKeys:
    """The keys of the calls at one path."""

    def __init__(self, run: RunKeys, path: Path, key_path: Path) -> None:
        self.run, self.path, self.key_path = run, path, key_path
        self.counts: dict[str, int] = {}
        self.encoded: list[str] = []  # the conversation so far
        self.digest = GrowingDigest(f"[{encode(key_path)},")

    def key(self, call: Call[Any]) -> Key:
        base = self.digest.of(call.key(self), "]")
        count = self.counts[base] = self.counts.get(base, 0) + 1
        if self.run.key_format == KEY_FORMAT:
            return Key(f"{base}-{count}")
        old = _Format1(self.run, self.path, self.path)
        old_base = old.digest.of(call.key(old), "]")
        return Key(f"{base}-{count}", f"{old_base}-{count}" if old_base != base else "")

    def model(self, llm: Any) -> str:
        return encode(self.run.identity(llm))

    def messages(self, request: ModelRequest) -> list[str]:
        del self.encoded[request.known :]
        for message in request.messages[len(self.encoded) :]:
            comma = "," if self.encoded else ""
            self.encoded.append(comma + _encoded(message))
        return self.encoded

    def code(self, fn: Callable[..., Any], key_format: int = KEY_FORMAT) -> str:
        if (id(fn), key_format) not in self.run.code:
            from microcrew.runtime.code import Bytecode, Source

            reading = Bytecode() if key_format == 1 else Source()
            self.run.code[id(fn), key_format] = (fn, encode(digest(reading.of(fn))))
        return self.run.code[id(fn), key_format][1]

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        named = {name: self._shared(name, value) for name, value in kwargs.items()}
        return encode([self.run.objects.digest(args), named])

    def _shared(self, name: str, value: Any) -> str:
        """An input that all of a map's items get is read once, not once for each."""
        whichever_item = tuple(part for part, key in zip(self.path, self.key_path, strict=True) if part == key)
        latest = self.run.shared.get((whichever_item, name))
        if not latest or latest[0] is not value:
            latest = self.run.shared[whichever_item, name] = (value, self.run.objects.digest(value))
        return latest[1]


class _Format1(NodeKeys):
    def code(self, fn: Callable[..., Any], key_format: int = 1) -> str:
        return super().code(fn, key_format)

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
        return encode(self.run.objects.digest([args, sorted(kwargs.items())]))


def _encoded(message: Message) -> str:
    calls = [[call.name, call.arguments] for call in message.tool_calls]
    attachments = [attachment.digest for attachment in message.attachments]
    return encode([message.role, message.content, calls, *attachments])
