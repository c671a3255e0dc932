"""Anthropic's Messages format."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from microcrew._attachments import Attachment
from microcrew._messages import Message, Usage
from microcrew._models import providers
from microcrew._models.formats import Decoded, Prompt, count, in_order, json_list, parts
from microcrew._models.replies import text_of, tool_call

_THINKING = ("thinking", "redacted_thinking")
_SHARE_FOR_THINKING = {"low": 0.15, "medium": 0.4, "high": 0.75}  # Of the cap, where a model wants a number.


def encode(prompt: Prompt) -> dict[str, Any]:
    caching = providers.NO_CACHING not in prompt.workarounds
    backstory = "\n\n".join(message.content for message in prompt.messages if message.role == "system")
    system: dict[str, Any] = {"type": "text", "text": backstory}
    if caching:
        system["cache_control"] = {"type": "ephemeral"}
    takes_effort = prompt.reasoning != "none" and prompt.provider.thinking != "enabled"
    output = {"format": _format(prompt.schema), "effort": takes_effort and prompt.reasoning}
    tools = [{"name": t.name, "description": t.description, "input_schema": prompt.parameters(t)} for t in prompt.tools]
    turns = prompt.items(_turns)
    return {
        "model": prompt.model,
        "tools": tools or None,
        "system": [system] if backstory.strip() else None,
        "messages": json_list(_with_cache_marks(turns) if caching else turns),
        "output_config": {key: value for key, value in output.items() if value} or None,
        "thinking": _thinking(prompt.reasoning, prompt.provider.thinking, prompt.max_tokens or 0),
        "max_tokens": prompt.max_tokens,
        "stop_sequences": prompt.stop,
        "stream": prompt.stream or None,
    }


def _thinking(level: str | None, kind: str, cap: int) -> dict[str, Any] | None:
    if level == "none":
        return {"type": "disabled"}
    if level and kind == "enabled":
        return {"type": kind, "budget_tokens": max(1024, int(cap * _SHARE_FOR_THINKING[level]))}
    return {"type": kind} if level and kind else None


def _format(schema: dict[str, Any] | None) -> dict[str, Any] | None:
    from anthropic import transform_schema

    # The service closes every object, which would leave a `dict[str, int]` no answer but the empty one.
    if not schema or re.search(r'"additionalProperties": [t{]', json.dumps(schema)):
        return None
    try:
        return {"type": "json_schema", "schema": transform_schema(schema)}
    except ValueError:  # a field of any type
        return None


def _turns(messages: Sequence[Message], prompt: Prompt) -> list[dict[str, Any]]:
    turns: list[dict[str, Any]] = []
    for message in messages:
        role = "assistant" if message.role == "assistant" else "user"
        blocks = [] if message.role == "system" else _blocks(message, prompt)
        if turns and turns[-1]["role"] == role:
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    return turns


def _with_cache_marks(turns: list[bytes]) -> list[bytes]:
    """The end of this prompt is marked, to be written to the cache. So is the end of the one before it.

    The service looks back only twenty blocks from a mark, and a round of many calls has more.
    """
    marked = list(turns)
    for index in range(len(turns))[-3:]:
        if turns[index].startswith(b'{"role":"user"'):
            marked[index] = turns[index].removesuffix(b"}]}") + b',"cache_control":{"type":"ephemeral"}}]}'
    return marked


def _blocks(message: Message, prompt: Prompt) -> list[dict[str, Any]]:
    content = parts(message, "text", _attachment)
    if message.role == "tool":
        result = content if message.attachments else message.content
        return [{"type": "tool_result", "tool_use_id": _id(message.tool_call_id), "content": result}]
    calls = [{"type": "tool_use", "id": _id(c.id), "name": c.name, "input": c.arguments} for c in message.tool_calls]
    return in_order(prompt.kept(message), "tool_use", calls, content) if calls else content


def _attachment(attachment: Attachment) -> dict[str, Any]:
    source = {"type": "base64", "media_type": attachment.media_type, "data": attachment.base64}
    return {"type": "document" if attachment.is_pdf else "image", "source": source}


def _id(text: str) -> str:
    return re.sub(r"[^\w-]", "_", text, flags=re.ASCII)  # another model in a chain may have made it


def decode(body: dict[str, Any]) -> Decoded:
    blocks, usage = body.get("content") or [], body.get("usage")
    cached, writes = count(usage, "cache_read_input_tokens"), count(usage, "cache_creation_input_tokens")
    read = count(usage, "input_tokens")
    if read is not None:
        read += (cached or 0) + (writes or 0)  # the service counts the three apart
    thought = count(usage, "output_tokens_details", "thinking_tokens")
    return Decoded(
        text=text_of(blocks),
        calls=[tool_call(b.get("name"), b.get("input"), b.get("id")) for b in blocks if b.get("type") == "tool_use"],
        reasoning=text_of([block.get("thinking") for block in blocks]),
        ending=body.get("stop_reason"),
        usage=Usage(read, count(usage, "output_tokens"), 1, cached, thought),
        cache_writes=writes,
        opaque=_to_send_back(blocks),
    )


def _to_send_back(blocks: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """The reply's blocks in their order, if any of them is signed. A call only holds its place."""
    if not any(block.get("type") in _THINKING for block in blocks):
        return []
    kept = []
    for block in blocks:
        if block.get("type") in _THINKING:
            kept.append(block)
        elif block.get("type") == "tool_use":
            kept.append({"type": "tool_use"})
        elif text_of(block).strip():
            kept.append({"type": "text", "text": text_of(block)})
    return kept


class Stream:
    def __init__(self) -> None:
        self.blocks: dict[int, dict[str, Any]] = {}
        self.usage: dict[str, Any] = {}
        self.ended = None

    def feed(self, piece: dict[str, Any]) -> str:
        delta, usage = piece.get("delta") or {}, piece.get("message", piece).get("usage") or {}
        self.usage |= {key: tokens for key, tokens in usage.items() if tokens is not None}
        self.ended = delta.get("stop_reason") or self.ended
        if piece.get("type") == "content_block_start":
            self.blocks[piece["index"]] = piece["content_block"]
        for key in ("text", "thinking", "signature", "partial_json"):
            if delta.get(key):
                block = self.blocks[piece["index"]]
                field = "input" if key == "partial_json" else key
                block[field] = (block.get(field) or "") + delta[key]
        return text_of(delta.get("text"))

    def body(self) -> dict[str, Any]:
        return {"content": list(self.blocks.values()), "stop_reason": self.ended, "usage": self.usage}
