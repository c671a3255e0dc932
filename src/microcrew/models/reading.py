"""Reading what a model wrote: its reasoning, its arguments, and calls that it put in its text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from typing import Any

from microcrew.records.codec import clip, valid_unicode
from microcrew.records.messages import Message, ToolCall

_DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks inside strings
_OPENING = re.compile(r"\s*(?:```(?:json|xml|tool_call)?\s*)?(<tool_call>|<function=([\w-]+)[>=(]*)?\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|\)?>?</function>)?\s*(?:```(?!\w))?[\s,;]*")
_TAG = re.compile(r"(?:^|(?<=[.:!]))[ \t]*<(?:tool_call>|function=)", re.MULTILINE)
_QUOTING = re.compile(r"like this|for example|for instance|e\.g\.|would|could|syntax|format", re.IGNORECASE)
_INVENTED = re.compile(r"^Observation:|<tool_response>", re.MULTILINE)
_NOT_FOR_SHOW = re.compile(r"\s*(?:<tool_call>|<function=|<tool_response>|</think>)")
_UNFINISHED = re.compile(r"(?<!\s)\s*(?:<[\w/]{0,14}|[\ud800-\udbff])?\Z")  # may yet become a tag, or a character


def text_of(content: Any) -> str:
    """The text in a content field, whether that is a string, typed parts or null."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        return text_of(content.get("text")) if content.get("type", "text") in ("text", "output_text") else ""
    return "" if content is None else valid_unicode(str(content))


def tool_call(name: Any, arguments: Any, id: Any = "", opaque: Any = None) -> ToolCall:
    """A call whose arguments came as an object, as JSON encoded once or twice, or not at all."""
    name, id, value = text_of(name), text_of(id), arguments
    try:
        while isinstance(value, str) and value.strip():
            value = _DECODER.decode(value)
        if value and not isinstance(value, dict | str):
            raise ValueError("it is another kind of value")
        value = json.loads(valid_unicode(json.dumps(value, ensure_ascii=False))) if isinstance(value, dict) else {}
    except (ValueError, RecursionError) as error:
        problem = f"The arguments are not a JSON object ({error}): {clip(valid_unicode(str(arguments)), 200)}"
        return ToolCall(name, {}, id, problem, opaque)
    return ToolCall(name, value, id, opaque=opaque)


def tidy(message: Message, tools: Collection[str]) -> Message:
    """Move reasoning out of a reply's text, and turn calls written there into real ones."""
    thought, text = split_reasoning(message.content)
    calls = message.tool_calls
    if not calls and ("{" in text or "<" in text):
        text, calls = written_calls(text, tools)
    if calls:
        text = _INVENTED.split(text)[0]
    reasoning = "\n".join(filter(None, (message.reasoning, thought)))
    return replace(message, content=text.strip(), tool_calls=calls, reasoning=reasoning)


def split_reasoning(text: str) -> tuple[str, str]:
    """Reasoning, and the rest. A tag that the answer only mentions stays where it is."""
    before, tag, after = text.partition("</think>")
    if text.lstrip().startswith("<think>"):
        return before.lstrip().removeprefix("<think>").strip(), after
    # Some chat templates write the opening tag themselves. A mention has quotes, or a sentence, around it.
    if not tag or "<think>" in before:
        return "", text
    quoted = before.endswith(("`", '"', "'")) or before.count("```") % 2 or before.startswith(('{"', '["'))
    in_sentence = before.endswith(" ") and (after[:1] in " .,;:)" or re.match(r"\n[a-z]", after))
    if not (quoted or in_sentence):
        return before.strip(), after
    return "", text


def written_calls(text: str, tools: Collection[str]) -> tuple[str, tuple[ToolCall, ...]]:
    """The text before the calls that a reply clearly makes, and those calls. What follows them is invented."""
    for tag in _TAG.finditer(text):
        before = text[: tag.start()]
        calls, rest = _calls_at(text, tag.start())
        in_fence = before.count("```") % 2 and not _OPENING.fullmatch(before)
        alone = _OPENING.fullmatch(before)
        in_sentence = not alone and rest and (before[-1] != "\n" or rest[0].islower() or _QUOTING.search(before[-80:]))
        if calls and not in_fence and not in_sentence and (tools or alone):
            return "" if alone else before, calls
    calls, rest = _calls_at(text, 0)
    # A misspelt name still makes a call, so that the model is told the real ones. Any other is just JSON.
    meant = calls and {_letters(call.name) for call in calls} <= set(map(_letters, tools))
    return ("", calls) if meant and (not rest or rest.startswith(("Observation", "<"))) else (text, ())


def _letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())


def _calls_at(text: str, position: int) -> tuple[tuple[ToolCall, ...], str]:
    """The calls that follow one another from a position, and the text after them."""
    calls: list[ToolCall] = []
    while opening := _OPENING.match(text, position):
        value, end = None, opening.end()
        with suppress(ValueError, RecursionError):
            value, end = _DECODER.raw_decode(text, end)
        if opening[2] and value is not None:
            value = {"name": opening[2], "arguments": value}
        found = [_as_call(item) for item in (value if isinstance(value, list) else [value])]
        if found and all(found):
            calls += filter(None, found)
        elif opening[1] and text[opening.end() :].startswith(("{", "[")):
            body = text[opening.end() :].partition("</tool_call>")[0]
            named = re.search(r'"name"\s*:\s*"([\w-]+)"', body)
            problem = f"The call is not a JSON object with a name and arguments: {clip(body, 200)}"
            calls.append(ToolCall(opening[2] or (named[1] if named else "unknown"), problem=problem))
            end = opening.end() + len(body)
        else:
            break
        position = closing.end() if (closing := _CLOSING.match(text, end)) else end
    return tuple(calls), text[position:].strip()


def _as_call(value: Any) -> ToolCall | None:
    if isinstance(value, dict) and isinstance(value.get("function"), dict):
        value = value["function"]
    if (
        isinstance(value, dict)
        and "name" in value
        and value.keys() <= {"name", "arguments", "parameters", "id", "type"}
    ):
        return tool_call(value["name"], value.get("arguments", value.get("parameters")))
    return None


class Deltas:
    """Shows a reply's text as it arrives, holding back whatever may be reasoning or a call.

    Nothing is shown until `after` has come. What was held back for no reason is shown by `finish`.
    """

    def __init__(self, show: Callable[[str], None], has_tools: bool, after: str = "") -> None:
        self._show, self._has_tools, self._after = show, has_tools, after
        self._held, self._stopped = "", False
        self._shown: list[str] = []

    def feed(self, text: str) -> None:
        if self._stopped:
            return
        self._held += text
        if not (self._shown or self._after) and self._held.lstrip().startswith("<think>"):
            self._after = "</think>"
        if self._after and self._after not in self._held:
            self._held = self._held[-len(self._after) :]
            return
        if self._after:
            self._held, self._after = self._held.partition(self._after)[2], ""
        if not self._shown:
            self._held = self._held.lstrip()
            if self._has_tools and self._held.startswith(("{", "[", "`")):
                self._stopped = True
                return
        self._stopped = bool(tag := _NOT_FOR_SHOW.search(self._held))
        if (end := tag or _UNFINISHED.search(self._held)) and end.start():
            self._shown.append(valid_unicode(self._held[: end.start()]))
            self._held = self._held[end.start() :]
            self._show(self._shown[-1])

    def finish(self, content: str) -> None:
        shown = "".join(self._shown)
        if rest := content.removeprefix(shown) if content.startswith(shown) or "</think>" in self._held else "":
            self._show(rest)
