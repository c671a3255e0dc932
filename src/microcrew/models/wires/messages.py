"""Anthropic's Messages format."""

from __future__ import annotations

import json
import re
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from microcrew.models.reading import text_of, tool_call
from microcrew.models.wires import reply, schema_for
from microcrew.records.messages import Message, ModelRequest, Reply

if TYPE_CHECKING:
    from microcrew.models.route import Route

MAX_TOKENS = 16_000  # the service insists on a cap
_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def encode(call: ModelRequest, route: Route, stream: bool, extra: dict[str, Any]) -> dict[str, Any]:
    turns: list[dict[str, Any]] = []
    for message in call.messages:
        role = "assistant" if message.role == "assistant" else "user"
        if message.role != "system" and (blocks := _blocks(message, route, bool(call.tools))):
            earlier = turns.pop()["content"] if turns and turns[-1]["role"] == role else []
            turns.append({"role": role, "content": earlier + blocks})
    tools = [{"name": t.name, "description": t.description, "input_schema": t.parameters} for t in call.tools]
    return {
        "model": route.model,
        "system": "\n\n".join(message.content for message in call.messages if message.role == "system") or None,
        "messages": turns,
        "tools": tools or None,
        "output_config": _output(schema_for(call, route)),
        "max_tokens": route.llm.max_tokens or MAX_TOKENS,
        "stop_sequences": extra.get("stop"),
        "stream": stream or None,
    }


def _output(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    from anthropic import transform_schema

    # The service closes every object, which would leave a `dict[str, int]` no answer but the empty one.
    if schema and not re.search(r'"additionalProperties": [t{]', json.dumps(schema)):
        with suppress(ValueError):  # a field of any type
            return {"format": {"type": "json_schema", "schema": transform_schema(schema)}}
    return None


def _blocks(message: Message, route: Route, has_tools: bool) -> list[dict[str, Any]]:
    """The service refuses calls and results in a request that offers no tools, so there they are told as text."""
    text, calls = message.content, message.tool_calls
    if message.role == "tool" and has_tools:
        return [{"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": text}]
    if not has_tools:
        told = [f"I called {call.name} with {json.dumps(call.arguments, ensure_ascii=False)}." for call in calls]
        text, calls = "\n".join([f"{message.name} gave: {text}" if message.role == "tool" else text, *told]), ()
    thinking = message.opaque if calls and message.opaque and message.issuer == route.issuer else []
    uses = [{"type": "tool_use", "id": _id(call.id), "name": call.name, "input": call.arguments} for call in calls]
    return [*thinking, *([{"type": "text", "text": text}] if text.strip() else []), *uses]


def _id(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)  # another model in a chain may have made it


def decode(body: dict[str, Any], route: Route) -> Reply:
    blocks, usage = body.get("content") or [], body.get("usage") or {}
    calls = (tool_call(b.get("name"), b.get("input"), b.get("id")) for b in blocks if b.get("type") == "tool_use")
    thinking = [block for block in blocks if block.get("type") in ("thinking", "redacted_thinking")]
    reasoning = text_of([block.get("thinking") for block in thinking])
    read = sum(usage.get(key) or 0 for key in _INPUT) if "input_tokens" in usage else None
    counts = read, usage.get("output_tokens")
    return reply(route, text_of(blocks), calls, reasoning, body.get("stop_reason"), counts, thinking)


class Stream:
    def __init__(self) -> None:
        self.blocks: dict[int, dict[str, Any]] = {}
        self.usage: dict[str, Any] = {}
        self.ended = None

    def feed(self, piece: dict[str, Any]) -> str:
        delta, usage = piece.get("delta") or {}, piece.get("message", piece).get("usage") or {}
        self.usage |= {key: count for key, count in usage.items() if count is not None}
        self.ended = delta.get("stop_reason") or self.ended
        if piece.get("type") == "content_block_start":
            self.blocks[piece["index"]] = piece["content_block"]
        for key in ("text", "thinking", "signature", "partial_json"):
            if delta.get(key):
                block, field = self.blocks[piece["index"]], "input" if key == "partial_json" else key
                block[field] = (block.get(field) or "") + delta[key]
        return text_of(delta.get("text"))

    def body(self) -> dict[str, Any]:
        return {"content": list(self.blocks.values()), "stop_reason": self.ended, "usage": self.usage}
