"""`RecordedLLM`: a real model's replies, kept in a file and replayed."""

from __future__ import annotations

import bisect
import difflib
import json
import os
import threading
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from microcrew.models.client import Models
from microcrew.models.llm import LLMLike, StandIn
from microcrew.records.calls import address, label
from microcrew.records.errors import ConfigError, ModelUnavailable
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall
from microcrew.records.usage import Usage
from microcrew.records.values import clip, digest, strict_json
from microcrew.tables.writing import write_whole

FORMAT = 1
AGAIN = "To record it anew, run with MICROCREW_RECORD=1."


@dataclass
class Exchange:
    at: str  # the node's path, which tells equal requests apart
    request: dict[str, Any]
    reply: Reply
    replayed: int = 0


class RecordedLLM(StandIn):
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

    async def reply(self, request: ModelRequest) -> Reply:
        if not self.recording:
            return self._replay(request)
        reply = await Models().complete(self.llm, request, lambda *_: None)
        self._record(request, reply)
        return reply

    def _record(self, request: ModelRequest, reply: Reply) -> None:
        """In the order of the nodes' paths, not of the replies, so that the same run gives the same file."""
        entry = {"at": label(request.path), "request": _request_json(request), "reply": _reply_json(reply)}
        place = [part if isinstance(part, str) else f"{part:012}" for part in request.path]
        with self._lock:
            bisect.insort(self._written, (place, _as_text(entry)), key=lambda written: written[0])
            entries = ",\n".join(text for _, text in self._written)
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(self.path, f'{{"format": {FORMAT}, "exchanges": [\n{entries}\n]}}\n')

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
    return _message_json(reply.message) | facts


def _reply_from(data: dict[str, Any]) -> Reply:
    calls = tuple(ToolCall(**call) for call in data.get("calls", ()))
    message = Message("assistant", "\n".join(data.get("lines", ())), calls)
    read, written = data["tokens"]
    return Reply(message, Usage(read, written, 1), data.get("problem", ""), finish_reason=data.get("finish_reason", ""))


def _read(path: Path) -> list[Exchange]:
    try:
        data = json.loads(path.read_text("utf-8-sig"))
        if data["format"] <= FORMAT:
            return [Exchange(one["at"], one["request"], _reply_from(one["reply"])) for one in data["exchanges"]]
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ConfigError(f"{path} can't be read as a recording ({error}). {AGAIN}") from None
    raise ConfigError(f"{path} has format {data['format']}, and we read {FORMAT}. Upgrade microcrew.")
