"""OpenAI's Responses format, used without storing anything at the service."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from microcrew._attachments import Attachment
from microcrew._messages import Message, Usage
from microcrew._models import providers
from microcrew._models.formats import Decoded, Prompt, count, enforced_schema, in_order, json_list, parts
from microcrew._models.replies import text_of, tool_call


def encode(prompt: Prompt) -> dict[str, Any]:
    # Strict mode is the default here, and it refuses optional fields and open dictionaries.
    return {
        "model": prompt.model,
        "input": json_list(prompt.items(_input)),
        "tools": [{"type": "function", **prompt.function(tool), "strict": False} for tool in prompt.tools] or None,
        "text": prompt.schema and {"format": {"type": "json_schema", "strict": False, **enforced_schema(prompt)}},
        "reasoning": prompt.reasoning and {"effort": prompt.reasoning},
        "temperature": prompt.temperature,
        "max_output_tokens": prompt.max_tokens,
        "store": False,
        "include": None if providers.NO_INCLUDE in prompt.workarounds else ["reasoning.encrypted_content"],
        "stream": prompt.stream or None,
    }


def _input(messages: Sequence[Message], prompt: Prompt) -> list[dict[str, Any]]:
    return [item for message in messages for item in _items(message, prompt)]


def _items(message: Message, prompt: Prompt) -> list[dict[str, Any]]:
    content = parts(message, "input_text", _attachment) if message.attachments else message.content
    if message.role == "tool":
        return [{"type": "function_call_output", "call_id": message.tool_call_id, "output": content}]
    calls = [
        {"type": "function_call", "call_id": call.id, "name": call.name, "arguments": json.dumps(call.arguments)}
        for call in message.tool_calls
    ]
    text = [{"role": message.role, "content": content}] if content or not calls else []
    return in_order(prompt.kept(message), "function_call", calls, text)


def _attachment(attachment: Attachment) -> dict[str, Any]:
    if attachment.is_pdf:
        return {"type": "input_file", "filename": f"{attachment.digest[:8]}.pdf", "file_data": attachment.data_url}
    return {"type": "input_image", "image_url": attachment.data_url}


def decode(body: dict[str, Any]) -> Decoded:
    output, usage = body.get("output") or [], body.get("usage")

    def items(kind: str) -> list[dict[str, Any]]:
        return [item for item in output if item.get("type") == kind]

    final = [item for item in items("message") if item.get("phase") != "commentary"] or items("message")
    content = [part for item in final for part in item.get("content") or ()]
    summaries = [text_of(part.get("text")) for item in items("reasoning") for part in item.get("summary") or ()]
    ending = (body.get("incomplete_details") or {}).get("reason")
    if ending not in ("max_output_tokens", "content_filter"):
        ending = "refusal" if any(part.get("type") == "refusal" for part in content) else body.get("status")
    cached = count(usage, "input_tokens_details", "cached_tokens")
    thought = count(usage, "output_tokens_details", "reasoning_tokens")
    return Decoded(
        text=text_of(content),
        calls=[tool_call(c.get("name"), c.get("arguments"), c.get("call_id")) for c in items("function_call")],
        reasoning="\n".join(summaries),
        ending=ending,
        usage=Usage(count(usage, "input_tokens"), count(usage, "output_tokens"), 1, cached, thought),
        cache_writes=count(usage, "input_tokens_details", "cache_write_tokens"),
        opaque=_to_send_back(output),
    )


def _to_send_back(output: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The reply's items in their order, if it has any that only this service can read. A call only holds its place."""
    if not any(item.get("encrypted_content") or item.get("phase") for item in output):
        return []
    kept = []
    for item in output:
        if item.get("type") == "reasoning" and item.get("encrypted_content"):
            kept.append(item)
        elif item.get("type") == "function_call":
            kept.append({"type": "function_call"})
        elif item.get("type") == "message":
            phase = {"phase": item["phase"]} if item.get("phase") else {}
            kept.append({"type": "message", "role": "assistant", "content": text_of(item.get("content")), **phase})
    return kept


class Stream:
    def __init__(self) -> None:
        self.ended: dict[str, Any] = {}

    def feed(self, piece: dict[str, Any]) -> str:
        if piece.get("type") in ("response.completed", "response.incomplete", "response.failed"):
            self.ended = piece["response"]
        return text_of(piece.get("delta")) if piece.get("type") == "response.output_text.delta" else ""

    def body(self) -> dict[str, Any]:
        return self.ended
