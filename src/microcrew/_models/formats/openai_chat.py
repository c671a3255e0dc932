"""OpenAI's chat-completions format, which most services speak."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from typing import Any

from microcrew._attachments import Attachment
from microcrew._messages import Charge, Message, ToolCall, Usage
from microcrew._models import providers
from microcrew._models.formats import (
    Decoded,
    Prompt,
    alternating,
    attachments_after_results,
    count,
    enforced_schema,
    json_list,
    parts,
    to_json,
)
from microcrew._models.replies import text_of, tool_call

# The keys under which services send reasoning or its signature, and want it back.
_ECHOED = re.compile(r"reasoning_|thinking_|thought_|encrypted_|extra_content|provider_specific_fields")
_USUAL = {"role", "content", "tool_calls"}
_CACHED = ("cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens")
_json = json.JSONEncoder(ensure_ascii=False).encode


def encode(prompt: Prompt) -> dict[str, Any]:
    cap_name = "max_completion_tokens" if providers.COMPLETION_TOKENS in prompt.workarounds else "max_tokens"
    caching = prompt.provider.marks_cache and providers.NO_CACHING not in prompt.workarounds
    messages = prompt.items(_messages)
    body: dict[str, Any] = {
        "model": prompt.model,
        "messages": json_list(_with_cache_marks(messages) if caching else messages),
        "tools": [{"type": "function", "function": prompt.function(tool)} for tool in prompt.tools] or None,
        "temperature": prompt.temperature,
        cap_name: prompt.max_tokens,
        "stop": prompt.stop,
    }
    if prompt.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": enforced_schema(prompt)}
    if prompt.reasoning and prompt.provider.nested_effort:
        body["reasoning"] = {"effort": prompt.reasoning}
    elif prompt.reasoning:
        body["reasoning_effort"] = prompt.reasoning
    if prompt.stream:
        body["stream"] = True
    if prompt.stream and providers.NO_STREAM_OPTIONS not in prompt.workarounds:
        body["stream_options"] = {"include_usage": True}
    return body


def _with_cache_marks(messages: list[bytes]) -> list[bytes]:
    """Marks the backstory, the end of the previous prompt, and the end of this one."""
    marked = list(messages)
    ends = [index - 1 for index, message in enumerate(messages) if message.startswith(b'{"role":"assistant"')]
    for index in {0, *ends[-1:], -1}:
        message = json.loads(messages[index])
        if content := message["content"]:
            blocks = content if isinstance(content, list) else [{"type": "text", "text": content}]
            blocks[-1]["cache_control"] = {"type": "ephemeral"}
            marked[index] = to_json(message | {"content": blocks})
    return marked


def _messages(messages: Sequence[Message], prompt: Prompt) -> list[dict[str, Any]]:
    return [_message(message, prompt) for message in alternating(attachments_after_results(messages))]


def _message(message: Message, prompt: Prompt) -> dict[str, Any]:
    content = parts(message, "text", _attachment) if message.attachments else message.content
    sent: dict[str, Any] = {"role": message.role, "content": content}
    if message.tool_call_id:
        sent["tool_call_id"] = message.tool_call_id
    if message.tool_call_id and providers.NAMED_RESULTS in prompt.workarounds:
        sent["name"] = message.name
    if message.tool_calls and providers.NULL_CONTENT in prompt.workarounds:
        sent["content"] = content or None
    if message.tool_calls:
        sent["tool_calls"] = [_call(call, message.issuer == prompt.issuer) for call in message.tool_calls]
        if prompt.provider.placeholder_signature:
            sent["tool_calls"][0].setdefault("extra_content", prompt.provider.placeholder_signature)
    if providers.NO_ECHO not in prompt.workarounds:
        sent |= prompt.kept(message) or {}
    if providers.BLANK_REASONING in prompt.workarounds and message.role == "assistant":
        sent.setdefault("reasoning_content", message.reasoning)
    return sent


def _call(call: ToolCall, own: bool) -> dict[str, Any]:
    sent = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _json(call.arguments)}}
    if not (own and call.opaque):
        return sent
    by_key = _echoed(call.opaque) if isinstance(call.opaque, dict) else {}
    return sent | (by_key or {"extra_content": call.opaque})  # format 1 of the store kept that one value alone


def _attachment(attachment: Attachment) -> dict[str, Any]:
    if attachment.is_pdf:
        return {"type": "file", "file": {"filename": f"{attachment.digest[:8]}.pdf", "file_data": attachment.data_url}}
    return {"type": "image_url", "image_url": {"url": attachment.data_url}}


def _echoed(fields: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in fields.items() if value and _ECHOED.match(key)}


def decode(body: dict[str, Any]) -> Decoded:
    choice = (body.get("choices") or [{}])[0]
    said, usage = choice.get("message") or {}, body.get("usage") or {}
    calls = []
    for call in said.get("tool_calls") or ():
        function = call.get("function") or {}
        calls.append(tool_call(function.get("name"), function.get("arguments"), call.get("id"), _echoed(call) or None))
    return Decoded(
        text=text_of(said.get("content")),
        calls=calls,
        reasoning=text_of(said.get("reasoning") or said.get("reasoning_content")),
        ending="refusal" if said.get("refusal") else choice.get("finish_reason"),
        usage=_usage(usage),
        cache_writes=count(usage, "prompt_tokens_details", "cache_write_tokens"),
        opaque=_echoed(said),
        logprobs=(choice.get("logprobs") or {}).get("content") or (),
    )


def _usage(usage: Any) -> Usage:
    read, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
    total = count(usage, "total_tokens")
    thought = _first_count(usage, "completion_tokens_details", "reasoning_tokens")
    if read is not None and written is not None and total is not None and total > read + written:
        thought, written = thought or total - read - written, total - read  # Gemini counts its thinking only there
    cached = _first_count(usage, "prompt_tokens_details", *_CACHED)
    cost = usage.get("cost") if isinstance(usage, dict) else None
    if not isinstance(cost, int | float):
        return Usage(read, written, 1, cached, thought)
    if usage.get("is_byok"):  # With the user's own key behind it, OpenRouter's figure is only its fee.
        cost += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
    return Usage(read, written, 1, cached, thought, charges=(Charge(dollars=cost),))


def _first_count(usage: Any, details: str, *names: str) -> int | None:
    """A count in its usual place among the details, or else at the top under one of its names."""
    found = count(usage, details, names[0])
    for name in names:
        if found is None and name in usage:
            found = count(usage, name)
    return found


class Stream:
    def __init__(self) -> None:
        self.texts: dict[str, list[str]] = {"content": []}  # the pieces of each field that comes as text
        self.others: dict[str, Any] = {}
        self.calls: list[dict[str, Any]] = []
        self.by_index: dict[Any, dict[str, Any]] = {}
        self.ended = False
        self.finish = self.usage = self.error = None

    def feed(self, piece: dict[str, Any]) -> str:
        groq, choice = piece.get("x_groq") or {}, (piece.get("choices") or [{}])[0]
        self.usage = piece.get("usage") or groq.get("usage") or self.usage
        self.error = groq.get("error") or self.error
        self.finish = choice.get("finish_reason") or self.finish
        self.ended = bool(self.ended or self.finish or self.error or piece.get("done"))
        delta = choice.get("delta") or {}
        for part in delta.get("tool_calls") or ():
            self._add_to_call(part)
        content = delta.get("content")
        text = content if isinstance(content, str) else text_of(content)  # a piece may be half a character
        self.texts["content"].append(text)
        for key, value in delta.items():
            if value and key not in _USUAL and (key in ("reasoning", "refusal") or _ECHOED.match(key)):
                self._add_to_field(key, value)
        return text

    def _add_to_field(self, key: str, value: Any) -> None:
        if isinstance(value, str):
            self.texts.setdefault(key, []).append(value)
        elif isinstance(value, list):
            _add_blocks(self.others.setdefault(key, []), value)
        else:
            self.others[key] = value

    def _add_to_call(self, part: dict[str, Any]) -> None:
        function, index = part.get("function") or {}, part.get("index")
        call = self.by_index.get(index)
        if call is None or _is_another_call(part, call):
            call = self.by_index[index] = {"id": None, "function": {"name": "", "arguments": ""}}
            self.calls.append(call)
        call["id"] = call["id"] or part.get("id")
        call |= _echoed(part) | _echoed(call)
        arguments = function.get("arguments") or ""
        call["function"]["name"] = call["function"]["name"] or function.get("name")
        call["function"]["arguments"] += arguments if isinstance(arguments, str) else _json(arguments)

    def body(self) -> dict[str, Any]:
        said = {key: "".join(pieces) for key, pieces in self.texts.items()} | self.others | {"tool_calls": self.calls}
        return {"choices": [{"message": said, "finish_reason": self.finish}], "usage": self.usage, "error": self.error}


def _is_another_call(part: dict[str, Any], call: dict[str, Any]) -> bool:
    """Gemini gives all its calls one index, or none. There, a second name with no known id starts a new call."""
    if not ((part.get("function") or {}).get("name") and call["function"]["name"]):
        return False
    return bool(part["id"] != call["id"]) if part.get("id") else part.get("index") is None


def _add_blocks(blocks: list[Any], pieces: list[Any]) -> None:
    """A list may be spread over several deltas, and so may one block of it, which keeps its type and index."""
    for piece in pieces:
        block = next((block for block in reversed(blocks) if _is_same_block(block, piece)), None)
        if block is None:
            blocks.append(piece)
            continue
        for key, value in piece.items():
            if key in ("text", "summary", "thinking", "data", "signature") and isinstance(value, str):
                block[key] = (block.get(key) or "") + value
            elif block.get(key) is None:
                block[key] = value


def _is_same_block(block: Any, piece: Any) -> bool:
    if not (isinstance(block, dict) and isinstance(piece, dict)):
        return False
    if block.get("id") and piece.get("id") and block["id"] != piece["id"]:
        return False
    if "data" in piece and piece.get("index") is None and not piece.get("id"):  # nothing says that it goes on
        return False
    return block.get("index") == piece.get("index") and block.get("type") == piece.get("type", block.get("type"))
