"""Ollama's native format, which alone can set the window and forbid the silent dropping of messages."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from microcrew._messages import Message, Usage, size
from microcrew._models.formats import Decoded, Prompt, alternating, attachments_after_results, count, json_list
from microcrew._models.replies import text_of, tool_call

WINDOW = 8192  # tokens, at the least
ROOM = 2048  # tokens kept for a reply that has no `max_tokens`


def encode(prompt: Prompt) -> dict[str, Any]:
    # A new size reloads the model, so the window only grows, by doubling. Two bytes a token allows for dense text.
    needed = size(prompt.messages, prompt.tools) // 2 + (prompt.max_tokens or ROOM)
    prompt.state.window = max(prompt.state.window, WINDOW, 1 << needed.bit_length())
    options = {
        "num_ctx": prompt.state.window,
        "temperature": prompt.temperature,
        "num_predict": prompt.max_tokens,
        "stop": prompt.stop,
        "repeat_penalty": 1 if prompt.schema else None,  # Ollama's own keeps a model from copying a name into JSON.
    }
    return {
        "model": prompt.model,
        "messages": json_list(prompt.items(_messages)),
        "tools": [{"type": "function", "function": prompt.function(tool)} for tool in prompt.tools] or None,
        "format": prompt.schema,
        "think": False if prompt.reasoning == "none" else prompt.reasoning,
        "options": {key: value for key, value in options.items() if value is not None},
        "truncate": False,
        "shift": False,
        "stream": prompt.stream,
    }


def _messages(messages: Sequence[Message], prompt: Prompt) -> list[dict[str, Any]]:
    return [_message(message, prompt) for message in alternating(attachments_after_results(messages))]


def _message(message: Message, prompt: Prompt) -> dict[str, Any]:
    optional = {
        "tool_calls": [
            {"id": c.id, "function": {"name": c.name, "arguments": c.arguments}} for c in message.tool_calls
        ],
        "tool_name": message.name,
        "tool_call_id": message.tool_call_id,
        "images": [picture.base64 for picture in message.attachments],
        "thinking": prompt.kept(message),
    }
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def decode(body: dict[str, Any]) -> Decoded:
    said = body.get("message") or {}
    calls = said.get("tool_calls") or ()
    read, written = count(body, "prompt_eval_count"), count(body, "eval_count")
    thinking = text_of(said.get("thinking"))
    return Decoded(
        text=text_of(said.get("content")),
        calls=[tool_call(c["function"].get("name"), c["function"].get("arguments"), c.get("id")) for c in calls],
        reasoning=thinking,
        ending="incomplete" if body.get("done") is False else body.get("done_reason"),
        usage=Usage(read, written, 1, count(body, "prompt_eval_cached_count"), None),
        opaque=thinking,
        logprobs=body.get("logprobs") or (),
    )


class Stream:
    def __init__(self) -> None:
        self.said: dict[str, list[Any]] = {"content": [], "thinking": [], "tool_calls": []}
        self.ended: dict[str, Any] = {}

    def feed(self, piece: dict[str, Any]) -> str:
        said = piece.get("message") or {}
        text = text_of(said.get("content"))
        self.said["content"].append(text)
        self.said["thinking"].append(said.get("thinking"))
        self.said["tool_calls"] += said.get("tool_calls") or ()
        if piece.get("done"):
            self.ended = piece
        return text

    def body(self) -> dict[str, Any]:
        return self.ended | {"message": self.said}
