"""The chat-completions format."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from microcrew.models.failures import Failure
from microcrew.models.reading import text_of, tool_call
from microcrew.records.calls import ModelCall
from microcrew.records.messages import Message, Reply, Usage

if TYPE_CHECKING:
    from microcrew.models.route import Route

CUT_OFF = "Your reply was cut off at the length limit. Keep it shorter."


def encode(call: ModelCall, route: Route, stream: bool) -> dict[str, Any]:
    body: dict[str, Any] = {"model": route.model, "messages": [_message(message) for message in call.messages]}
    if call.tools:
        body["tools"] = [{"type": "function", "function": vars(tool)} for tool in call.tools]
    if call.schema and (route.provider.any_schema or call.schema.get("type") == "object"):
        body["response_format"] = {"type": "json_schema", "json_schema": {"name": "answer", "schema": call.schema}}
    if (temperature := route.llm.temperature) is not None or route.provider.name == "local":
        body["temperature"] = temperature or 0
    if route.llm.max_tokens is not None:
        body["max_tokens"] = route.llm.max_tokens
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body


def _message(message: Message) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.tool_calls:
        sent["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": json.dumps(c.arguments)}}
            for c in message.tool_calls
        ]
    if message.tool_call_id:
        sent["tool_call_id"] = message.tool_call_id
    return sent


def decode(body: dict[str, Any], route: Route) -> Reply:
    choice = (body.get("choices") or [{}])[0]
    said, usage = choice.get("message") or {}, body.get("usage") or {}
    calls = tuple(
        tool_call(call["function"].get("name"), call["function"].get("arguments"), call.get("id"))
        for call in said.get("tool_calls") or ()
    )
    return Reply(
        Message("assistant", text_of(said.get("content")), calls, reasoning=text_of(said.get("reasoning"))),
        Usage(usage.get("prompt_tokens"), usage.get("completion_tokens"), 1),
        CUT_OFF if choice.get("finish_reason") == "length" else "",
    )


class Stream:
    """Puts a streamed reply together as the body that it would have been."""

    def __init__(self, on_text: Callable[[str], None]) -> None:
        self.on_text = on_text
        self.text: list[str] = []
        self.calls: dict[int, dict[str, Any]] = {}
        self.finish = self.usage = None

    def feed(self, piece: dict[str, Any]) -> None:
        self.usage = piece.get("usage") or self.usage
        for choice in piece.get("choices") or ():
            self.finish = choice.get("finish_reason") or self.finish
            delta = choice.get("delta") or {}
            if text := delta.get("content"):
                self.text.append(text)
                self.on_text(text)
            for part in delta.get("tool_calls") or ():
                call = self.calls.setdefault(part["index"], {"id": part.get("id"), "function": {}})
                for key, value in part["function"].items():
                    call["function"][key] = call["function"].get(key, "") + (value or "")

    def body(self) -> dict[str, Any]:
        if not self.finish:
            raise Failure("transient", "broke off its reply")
        message = {"content": "".join(self.text), "tool_calls": list(self.calls.values())}
        return {"choices": [{"message": message, "finish_reason": self.finish}], "usage": self.usage}
