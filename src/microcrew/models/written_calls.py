"""What a reply really is, whatever its dress: reasoning or calls in its text, or an answer given as a call."""

from __future__ import annotations

import json
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from microcrew.models.markup import BEGINNING, as_plain_calls
from microcrew.models.reading import DECODER, split_channels, split_reasoning, tool_call
from microcrew.records.messages import Message, ModelRequest, ToolCall
from microcrew.records.values import clip

_MARKUP = re.compile(BEGINNING)
_OPENING = re.compile(r"\s*(?:```(?:json|xml|tool_call)?\s*)?(<tool_call>|<function=([\w.-]+)[>=(]*)?\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|\)?>?</function>)?\s*(?:```(?!\w))?[\s,;]*")
_TAG = re.compile(r"(?:^|(?<=[.:!]))[ \t]*<(?:tool_call>|function=)", re.MULTILINE)
_QUOTING = re.compile(r"like this|for example|for instance|e\.g\.|would|could|syntax|format", re.IGNORECASE)
_INVENTED = re.compile(r"^Observation:|<tool_response>", re.MULTILINE)
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_ANSWER_NAMES = {"json", "answer", "final", "finalanswer", "finalresult", "response", "output", "result", "assistant"}


def tidy(message: Message, request: ModelRequest, think_tag: str = "") -> Message:
    """The message with its reasoning, its calls and its answer each in their own field."""
    thought, text, written = split_channels(message.content) or (*split_reasoning(message.content, think_tag), ())
    calls = message.tool_calls or written
    if not calls and ("{" in text or "<" in text):
        text, calls = _written_calls(text, request)
    if len(calls) == 1 and _is_the_answer(calls[0], request):
        text, calls = calls[0].written or json.dumps(calls[0].arguments, ensure_ascii=False), ()
    if calls:
        text = _INVENTED.split(text)[0]
    if not thought and text.strip() == message.content and calls == message.tool_calls:
        return message
    reasoning = "\n".join(filter(None, (message.reasoning, thought)))
    return replace(message, content=text.strip(), tool_calls=calls, reasoning=reasoning)


def _tool_names(request: ModelRequest) -> set[str]:
    """When it is asked for its final answer, a model is offered no tools, but may write a call all the same."""
    names = [tool.name for tool in request.tools] or [m.name for m in request.messages if m.role == "tool"]
    return set(map(_letters, names))


def _letters(name: str) -> str:
    """A misspelt name still makes a call, so that the model is told the real ones."""
    return re.sub(r"[\W_]", "", name.lower())


def _is_the_answer(call: ToolCall, request: ModelRequest) -> bool:
    """Some models give a typed answer as a call to a tool that does not exist, such as `json`."""
    if not request.answer_schema or _letters(call.name) in _tool_names(request):
        return False
    schema = request.answer_schema
    as_for_a_tool = any(_fits(call.arguments, tool.parameters) for tool in request.tools)
    return _letters(call.name) in _ANSWER_NAMES or (_fits(call.arguments, schema) and not as_for_a_tool)


def _fits(value: Any, schema: dict[str, Any]) -> bool:
    """Whether a value has the fields that a schema names. Their types are checked later."""
    if isinstance(value, list):
        return isinstance(schema.get("items"), dict) and all(_fits(item, schema["items"]) for item in value)
    if any(_fits(value, option) for option in schema.get("anyOf") or schema.get("oneOf") or ()):
        return True
    fields = schema.get("properties", {}).keys()
    return bool(value) and isinstance(value, dict) and set(schema.get("required", ())) <= value.keys() <= fields


def _written_calls(text: str, request: ModelRequest) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the calls that a reply clearly makes, and those calls. What follows them is invented."""
    tools = _tool_names(request)
    if _MARKUP.search(text) and (tagged := _tagged_calls(as_plain_calls(text, request.tools), tools)):
        return tagged
    calls, rest = _calls_at(text, 0)
    names_tools = calls and all(_letters(c.name) in {*tools, "json"} or _is_the_answer(c, request) for c in calls)
    if not (tools and names_tools) or (rest and not rest.startswith(("Observation", "<"))):
        return text, ()
    return (text, ()) if _is_plain_json(text, request) else ("", calls)


def _is_plain_json(text: str, request: ModelRequest) -> bool:
    """Whether JSON that names a tool is an answer all the same, as `{"name": "search"}` may well be."""
    opening = _OPENING.match(text)
    try:
        value = DECODER.raw_decode(text, opening.end() if opening else 0)[0]
    except ValueError:
        return False
    if _fits(value, request.answer_schema or {}):
        return True
    first = value[0] if isinstance(value, list) else value
    if first.keys() & {"arguments", "parameters", "function"}:
        return False
    takes_nothing = [tool.name for tool in request.tools if not tool.parameters.get("properties")]
    return bool(request.answer_schema) or first["name"] not in takes_nothing


def _tagged_calls(text: str, tools: Collection[str]) -> tuple[str, tuple[ToolCall, ...]] | None:
    for tag in _TAG.finditer(text):
        before = text[: tag.start()]
        calls, rest = _calls_at(text, tag.start())
        if calls and _OPENING.fullmatch(before):
            return "", calls
        in_fence = before.count("```") % 2
        in_sentence = rest and (not before.endswith("\n") or rest[0].islower() or _QUOTING.search(before[-80:]))
        if calls and tools and not (in_fence or in_sentence):
            return before, calls
    return None


def _calls_at(text: str, position: int) -> tuple[tuple[ToolCall, ...], str]:
    """The calls that follow one another from a position, and the text after them."""
    calls: list[ToolCall] = []
    while opening := _OPENING.match(text, position):
        tag, name = opening.groups()
        value, end = None, opening.end()
        with suppress(ValueError, RecursionError):
            value, end = DECODER.raw_decode(text, end)
        if name and value is not None:
            value = {"name": name, "arguments": value}
        found = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
        if found and all(found):
            calls += filter(None, found)
        elif tag and text.startswith(("{", "[", "<function=", "<parameter="), opening.end()):
            body = text[opening.end() :].partition("</tool_call>")[0]
            calls.append(_unreadable(name, body))
            end = opening.end() + len(body)
        else:
            break
        closing = _CLOSING.match(text, end)
        position = closing.end() if closing else end
    return tuple(calls), text[position:].strip()


def _as_call(value: Any) -> ToolCall | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if not (isinstance(value, dict) and "name" in value and value.keys() <= _CALL_KEYS):
        return None
    return tool_call(value["name"], value.get("arguments", value.get("parameters")))


def _unreadable(name: str | None, body: str) -> ToolCall:
    named = re.search(r'(?:"name"\s*:\s*"|<function=)([\w-]+)', body)
    problem = f"The call is not a JSON object with a name and arguments: {clip(body, 200)}"
    return ToolCall(name or (named[1] if named else "unknown"), problem=problem)
