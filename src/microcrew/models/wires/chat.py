"""The chat-completions format."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Any

from microcrew.models.providers import GEMINI, GROQ, LOCAL
from microcrew.models.reading import text_of, tool_call
from microcrew.models.wires import reply, schema_for
from microcrew.records.messages import Message, ModelRequest, Reply

if TYPE_CHECKING:
    from microcrew.models.route import Route

_UNSIGNED = {"google": {"thought_signature": "skip_thought_signature_validator"}}


def encode(call: ModelRequest, route: Route, stream: bool, extra: dict[str, Any]) -> dict[str, Any]:
    schema, llm, groq = schema_for(call, route), route.llm, route.provider is GROQ
    stream = stream and not (schema and groq and "response_format" not in route.account.refused)  # Groq takes one only
    return {
        "model": route.model,
        "messages": [_message(message, route) for message in call.messages],
        "tools": [{"type": "function", "function": vars(tool)} for tool in call.tools] or None,
        "response_format": schema and {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}},
        "temperature": 0 if llm.temperature is None and route.provider is LOCAL else llm.temperature,
        "max_completion_tokens" if "max_tokens" in route.account.refused else "max_tokens": llm.max_tokens,
        "stream": stream or None,
        "stream_options": {"include_usage": True} if stream and not groq else None,
    } | extra


def _message(message: Message, route: Route) -> dict[str, Any]:
    sent: dict[str, Any] = {"role": message.role, "content": message.content}
    own = message.issuer == route.issuer
    if message.tool_call_id:
        sent["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        sent["tool_calls"] = [
            {"id": c.id, "type": "function", "function": {"name": c.name, "arguments": _json(c.arguments)}}
            | ({"extra_content": c.opaque} if own and c.opaque else {})
            for c in message.tool_calls
        ]
        if route.provider is GEMINI:  # it refuses a turn whose first call is unsigned, such as another model's
            sent["tool_calls"][0].setdefault("extra_content", _UNSIGNED)
    return sent | message.opaque if own and message.opaque else sent


_json = json.JSONEncoder(ensure_ascii=False).encode


def decode(body: dict[str, Any], route: Route) -> Reply:
    choice = (body.get("choices") or [{}])[0]
    said, usage = choice.get("message") or {}, body.get("usage") or {}
    calls = (
        tool_call(function.get("name"), function.get("arguments"), call.get("id"), call.get("extra_content"))
        for call in said.get("tool_calls") or ()
        for function in [call.get("function") or {}]
    )
    read, written, total = map(usage.get, ("prompt_tokens", "completion_tokens", "total_tokens"))
    if type(read) is type(written) is type(total) is int:
        written = max(written, total - read)  # Gemini counts its thinking only in the total
    ending = "refusal" if said.get("refusal") else choice.get("finish_reason")
    opaque = {key: said[key] for key in ("extra_content", "reasoning_details") if said.get(key)}
    return reply(route, text_of(said.get("content")), calls, _reasoning(said), ending, (read, written), opaque)


def _reasoning(said: dict[str, Any]) -> str:
    return text_of(said.get("reasoning") or said.get("reasoning_content"))


class Stream:
    def __init__(self) -> None:
        self.text: list[str] = []
        self.reasoning: list[str] = []
        self.calls: list[dict[str, Any]] = []
        self.by_index: dict[Any, dict[str, Any]] = {}
        self.rest: dict[str, Any] = {}
        self.ended = False
        self.finish = self.usage = self.error = None

    def feed(self, piece: dict[str, Any]) -> str:
        groq, choice = piece.get("x_groq") or {}, (piece.get("choices") or [{}])[0]
        self.usage = piece.get("usage") or groq.get("usage") or self.usage
        self.error = groq.get("error") or self.error
        self.finish = choice.get("finish_reason") or self.finish
        self.ended = bool(self.ended or self.finish or self.error or piece.get("done"))
        delta = choice.get("delta") or {}
        self.rest |= {key: delta[key] for key in ("extra_content", "refusal") if delta.get(key)}
        for part in delta.get("tool_calls") or ():
            self._add(part)
        self.reasoning.append(_reasoning(delta))
        content = delta.get("content")
        self.text.append(content if isinstance(content, str) else text_of(content))  # a piece may be half a character
        return self.text[-1]

    def _add(self, part: dict[str, Any]) -> None:
        function, index = part.get("function") or {}, part.get("index")
        call = self.by_index.get(index)
        # Gemini gives all its calls one index, or none: there, a name that comes with no known id starts a new call.
        named_again = call and function.get("name") and call["function"]["name"]
        if not call or (named_again and (part["id"] != call["id"] if part.get("id") else index is None)):
            call = self.by_index[index] = {"id": None, "function": {"name": "", "arguments": ""}}
            self.calls.append(call)
        call |= {key: part[key] for key in ("id", "extra_content") if part.get(key) and not call.get(key)}
        arguments = function.get("arguments") or ""
        call["function"]["name"] = call["function"]["name"] or function.get("name")
        call["function"]["arguments"] += arguments if isinstance(arguments, str) else _json(arguments)

    def body(self) -> dict[str, Any]:
        said = {"content": "".join(self.text), "reasoning": "".join(self.reasoning), "tool_calls": self.calls}
        choice = {"message": said | self.rest, "finish_reason": self.finish}
        return {"choices": [choice], "usage": self.usage, "error": self.error}
