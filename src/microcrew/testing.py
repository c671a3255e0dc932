"""Models for tests, which need no network and no key: one that follows a script, and one that replays a recording."""

from __future__ import annotations

import atexit
import difflib
import inspect
import json
import os
import threading
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from microcrew._files import write_whole
from microcrew._messages import Message, ModelRequest, NodePath, Reply, ToolCall, ToolSpec, Usage, address, label
from microcrew._models.client import ModelClient
from microcrew._models.llm import InProcessLLM, LLMLike
from microcrew._models.replies import tool_call
from microcrew._values import as_text, clip, digest, strict_json
from microcrew.errors import ConfigError, ModelError, ModelUnavailable

__all__ = ["RecordedLLM", "Request", "ScriptedLLM", "call"]


@dataclass(frozen=True)
class Request:
    """What an agent asked of the model."""

    agent: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...]
    path: NodePath

    @property
    def prompt(self) -> str:
        """The text of all the messages."""
        return "\n".join(message.content for message in self.messages)


def call(tool: str, /, **arguments: Any) -> ToolCall:
    """A reply that calls a tool. A tuple of them is one reply with several calls."""
    return tool_call(tool, json.loads(as_text(arguments)))


class ScriptedLLM(InProcessLLM):
    """Replies from a list, in order; from a dict, by the agent's name; or from a function of the `Request`.

    A reply is text, a `call(...)`, an exception to raise, or any other value, which is sent as JSON. In a dict, a
    list is that agent's replies in order, and anything else is its reply every time. Usage counts words.
    """

    def __init__(self, replies: Sequence[Any] | Mapping[str, Any] | Callable[[Request], Any]) -> None:
        super().__init__("scripted", base_url="scripted:")
        self.requests: list[Request] = []
        self._lock = threading.Lock()
        self._script = _queued(replies)

    @property
    def unused(self) -> list[Any]:
        """The listed replies that nobody has asked for."""
        scripts = self._script.values() if isinstance(self._script, dict) else [self._script]
        return [reply for script in scripts if isinstance(script, deque) for reply in script]

    async def reply(self, request: ModelRequest) -> Reply:
        said = self._next(Request(address(request.path)[-1], request.messages, request.tools, request.path))
        if inspect.isawaitable(said):
            said = await said
        if isinstance(said, BaseException):
            raise said
        several = tuple(said) if isinstance(said, list | tuple) else (said,)
        calls = several if all(isinstance(one, ToolCall) for one in several) else ()
        text = "" if calls or said is None else as_text(said)
        words = sum(len(message.content.split()) for message in request.messages)
        return Reply(Message("assistant", text, calls), Usage(words, len(text.split()), 1))

    def _next(self, request: Request) -> Any:
        with self._lock:
            self.requests.append(request)
            script = self._script.get(request.agent, deque()) if isinstance(self._script, dict) else self._script
            if isinstance(script, deque):
                if not script:
                    raise ModelError(f"The script has no reply left for {request.agent!r}. Add one to the ScriptedLLM.")
                script = script.popleft()
        return script(request) if callable(script) else script


def _queued(replies: Any) -> Any:
    if isinstance(replies, Mapping):
        return {name: deque(own) if isinstance(own, list) else own for name, own in replies.items()}
    return deque(replies) if isinstance(replies, list | tuple) else replies


# `RecordedLLM`: a real model's replies, kept in a file and replayed.

FORMAT = 1
ENDING = "\n]}\n"
LARGE_FILE = 50_000  # bytes
AGAIN = "To record it anew, run with MICROCREW_RECORD=1."


@dataclass
class Exchange:
    at: str  # the node's path, which tells equal requests apart
    request: dict[str, Any]
    reply: Reply
    replayed: int = 0


class RecordedLLM(InProcessLLM):
    """With no file yet, or with `MICROCREW_RECORD=1`, it asks `llm` and writes the file. Otherwise it replays that."""

    def __init__(self, path: str | os.PathLike[str], llm: LLMLike = None) -> None:
        self.path, self.llm = Path(path).expanduser().resolve(), llm
        super().__init__(f"recorded {self.path.name}", base_url="recorded:")
        self.recording = os.environ.get("MICROCREW_RECORD") == "1" or not self.path.exists()
        self._lock = threading.Lock()
        self._written: list[tuple[list[str], str]] = []  # each exchange's place in the file, and its text
        self._exchanges: dict[str, list[Exchange]] = defaultdict(list)
        for exchange in () if self.recording else _read(self.path):
            self._exchanges[digest(exchange.request)].append(exchange)
        self._take = os.urandom(8).hex() if self.recording else digest(self.path.read_bytes().decode())
        self._size = 0  # Of the file, as this model has left it.
        if self.recording:
            atexit.register(self._finish)

    def identity(self) -> str:
        """Each recording is another model to a store, which would otherwise answer requests that it has to hold."""
        return super().identity() + self._take

    async def reply(self, request: ModelRequest) -> Reply:
        if not self.recording:
            return self._replay(request)
        reply = await ModelClient().request(self.llm, request, lambda *_: None)
        self._record(request, reply)
        return reply

    def _record(self, request: ModelRequest, reply: Reply) -> None:
        """A large file is only added to, and is put in order when the process ends."""
        entry = {"at": label(request.path), "request": _request_json(request), "reply": _reply_json(reply)}
        place = [part if isinstance(part, str) else f"{part:012}" for part in request.path]
        with self._lock:
            self._written.append((place, _as_text(entry)))
            if self._size < LARGE_FILE or not self._is_as_left():
                self._write_in_order()
                return
            with self.path.open("r+b") as file:
                file.seek(-len(ENDING), os.SEEK_END)
                file.write(f",\n{self._written[-1][1]}{ENDING}".encode())
                self._size = file.tell()

    def _write_in_order(self) -> None:
        """That of the nodes' paths, not of the replies, so that the same run gives the same file."""
        entries = ",\n".join(text for _, text in sorted(self._written, key=lambda written: written[0]))
        write_whole(self.path, f'{{"format": {FORMAT}, "exchanges": [\n{entries}{ENDING}')
        self._size = self.path.stat().st_size

    def _is_as_left(self) -> bool:
        return self.path.exists() and self.path.stat().st_size == self._size

    def _finish(self) -> None:
        if self._size >= LARGE_FILE and self._is_as_left():
            self._write_in_order()

    def _replay(self, request: ModelRequest) -> Reply:
        asked, at = _request_json(request), label(request.path)
        equal = self._exchanges.get(digest(asked))
        if not equal:
            raise ModelUnavailable(f"{self.path} does not hold this request. {AGAIN}{self._difference(asked)}")
        with self._lock:
            exchange = min(equal, key=lambda one: (one.at != at, one.replayed))
            exchange.replayed += 1
        return exchange.reply

    def _difference(self, asked: dict[str, Any]) -> str:
        new = _as_text(asked).split("\n")
        words = set(" ".join(new).split())
        recorded = [_as_text(equal[0].request) for equal in self._exchanges.values()]
        if not recorded:
            return ""
        nearest = min(recorded, key=lambda text: len(words ^ set(text.split())))
        lines = difflib.unified_diff(nearest.split("\n"), new, "the nearest one", "this one", n=1, lineterm="")
        return "\n" + clip("\n".join(lines), 4000)


def _as_text(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def _filled(**fields: Any) -> Any:
    return strict_json({name: value for name, value in fields.items() if value})


def _request_json(request: ModelRequest) -> Any:
    messages = [_message_json(message) for message in request.messages]
    return _filled(agent=address(request.path)[-1], messages=messages, tools=request.tools, schema=request.schema)


def _message_json(message: Message) -> Any:
    """A text is a list of lines, for diffs. A service's ids and signed fields are left out."""
    return _filled(
        role=message.role,
        lines=message.content and message.content.split("\n"),
        calls=[_filled(name=call.name, arguments=call.arguments, problem=call.problem) for call in message.tool_calls],
        attachments=[attachment.digest for attachment in message.attachments],
    )


def _reply_json(reply: Reply) -> Any:
    tokens = [reply.usage.input_tokens, reply.usage.output_tokens]
    facts = _filled(problem=reply.problem, finish_reason=reply.finish_reason, model=reply.model, tokens=tokens)
    return _message_json(reply.message) | facts | _filled(room=reply.room)


def _reply_from(data: dict[str, Any]) -> Reply:
    calls = tuple(ToolCall(**call) for call in data.get("calls", ()))
    message = Message("assistant", "\n".join(data.get("lines", ())), calls)
    read, written = data["tokens"]
    facts = {name: data[name] for name in ("problem", "finish_reason", "room") if name in data}
    return Reply(message, Usage(read, written, 0 if "room" in facts else 1), **facts)


def _read(path: Path) -> list[Exchange]:
    try:
        data = json.loads(path.read_text("utf-8-sig"))
        if data["format"] <= FORMAT:
            return [Exchange(one["at"], one["request"], _reply_from(one["reply"])) for one in data["exchanges"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} can't be read as a recording ({error}). {AGAIN}") from None
    raise ConfigError(f"{path} has format {data['format']}, and we read {FORMAT}. Upgrade microcrew.")
