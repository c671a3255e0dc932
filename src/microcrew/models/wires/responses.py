"""OpenAI's Responses format, used without storing anything at the service."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from microcrew.models.reading import text_of, tool_call
from microcrew.models.wires import reply, schema_for
from microcrew.records.messages import Message, ModelRequest, Reply

if TYPE_CHECKING:
    from microcrew.models.route import Route


def encode(call: ModelRequest, route: Route, stream: bool, extra: dict[str, Any]) -> dict[str, Any]:
    schema = schema_for(call, route)
    # Strict mode, the default here, refuses optional fields and open dictionaries.
    return {
        "model": route.model,
        "input": [item for message in call.messages for item in _items(message, route)],
        "tools": [{"type": "function", **vars(tool), "strict": False} for tool in call.tools] or None,
        "text": schema and {"format": {"type": "json_schema", "name": "answer", "schema": schema, "strict": False}},
        "temperature": route.llm.temperature,
        "max_output_tokens": route.llm.max_tokens,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "stream": stream or None,
    }


def _items(message: Message, route: Route) -> list[dict[str, Any]]:
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": message.content}]
    reasoning = message.opaque if message.opaque and message.issuer == route.issuer else []
    text = [{"role": message.role, "content": message.content}] if message.content or not message.tool_calls else []
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
        for call in message.tool_calls
    ]
    return [*reasoning, *text, *calls]


def decode(body: dict[str, Any], route: Route) -> Reply:
    def items(kind: str) -> list[dict[str, Any]]:
        return [item for item in body.get("output") or () if item.get("type") == kind]

    calls = (tool_call(item.get("name"), item.get("arguments"), item.get("call_id")) for item in items("function_call"))
    final = [item for item in items("message") if item.get("phase") != "commentary"] or items("message")
    parts = [part for item in final for part in item.get("content") or ()]
    summary = "\n".join(text_of(part.get("text")) for item in items("reasoning") for part in item.get("summary") or ())
    ending = "refusal" if any(part.get("type") == "refusal" for part in parts) else body.get("status")
    if (body.get("incomplete_details") or {}).get("reason") == "max_output_tokens":
        ending = "length"
    counts = map((body.get("usage") or {}).get, ("input_tokens", "output_tokens"))
    opaque = [item for item in items("reasoning") if item.get("encrypted_content")]
    return reply(route, text_of(parts), calls, summary, ending, counts, opaque)


class Stream:
    def __init__(self) -> None:
        self.ended: dict[str, Any] = {}

    def feed(self, piece: dict[str, Any]) -> str:
        if piece.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            self.ended = piece["response"]
        return text_of(piece.get("delta")) if piece.get("type") == "response.output_text.delta" else ""

    def body(self) -> dict[str, Any]:
        return self.ended
