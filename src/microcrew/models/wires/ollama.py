"""Ollama's native format, which alone can set the window and forbid the silent dropping of messages."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from microcrew.models.reading import text_of, tool_call
from microcrew.models.trimming import size
from microcrew.models.wires import reply, schema_for
from microcrew.records.messages import Message, ModelRequest, Reply

if TYPE_CHECKING:
    from microcrew.models.route import Route

WINDOW = 8192  # tokens, at the least
ROOM = 2048  # tokens kept for a reply that has no `max_tokens`


def encode(call: ModelRequest, route: Route, stream: bool, extra: dict[str, Any]) -> dict[str, Any]:
    # A new size reloads the model, so the window only grows, by doubling. Two bytes a token allows for dense text.
    needed = size(call) // 2 + (route.llm.max_tokens or ROOM)
    route.account.window = window = max(route.account.window, WINDOW, 1 << needed.bit_length())
    options = {"temperature": route.llm.temperature, "num_predict": route.llm.max_tokens, "stop": extra.get("stop")}
    return {
        "model": route.model,
        "messages": [_message(message) for message in call.messages],
        "tools": [{"type": "function", "function": vars(tool)} for tool in call.tools] or None,
        "format": schema_for(call, route),
        "options": {"num_ctx": window} | {key: value for key, value in options.items() if value is not None},
        "truncate": False,
        "shift": False,
        "stream": stream,
    }


def _message(message: Message) -> dict[str, Any]:
    calls = [{"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls]
    extras = {"tool_calls": calls, "tool_name": message.name, "tool_call_id": message.tool_call_id}
    return {"role": message.role, "content": message.content} | {key: value for key, value in extras.items() if value}


def decode(body: dict[str, Any], route: Route) -> Reply:
    said, counts = body.get("message") or {}, (body.get("prompt_eval_count"), body.get("eval_count"))
    calls = (
        tool_call(call["function"].get("name"), call["function"].get("arguments"), call.get("id"))
        for call in said.get("tool_calls") or ()
    )
    ending = "incomplete" if body.get("done") is False else body.get("done_reason")
    return reply(route, text_of(said.get("content")), calls, text_of(said.get("thinking")), ending, counts)


class Stream:
    def __init__(self) -> None:
        self.said: dict[str, list[Any]] = {"content": [], "thinking": [], "tool_calls": []}
        self.ended: dict[str, Any] = {}

    def feed(self, piece: dict[str, Any]) -> str:
        said = piece.get("message") or {}
        self.said["content"].append(text := text_of(said.get("content")))
        self.said["thinking"].append(said.get("thinking"))
        self.said["tool_calls"] += said.get("tool_calls") or ()
        self.ended = piece if piece.get("done") else self.ended
        return text

    def body(self) -> dict[str, Any]:
        return self.ended | {"message": self.said}
