"""Reading a reply: its text, its reasoning and its calls, in whatever markup a model has written them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from microcrew._messages import Message, ModelRequest, ToolCall, ToolSpec
from microcrew._values import clip, valid_unicode

DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks inside strings
# How models open and close the reasoning that they leave in their text.
THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", "◁think▷": "◁/think▷", "<seed:think>": "</seed:think>"}

# gpt-oss writes in channels. A server that does not parse them passes on their markup, or only the words in it.
_CHANNELS = re.compile(r"\s*(<\|start\|>assistant)?\s*(to=\S+?\s*)?<\|channel\|>")
_IN_CHANNEL = re.compile(r"(.{0,300}?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|(?=<\|start\|>)|\Z)", re.DOTALL)
_BARE_CHANNELS = re.compile(r"analysis(?=[A-Z])(.*)assistantfinal(.*)", re.DOTALL)


def text_of(content: Any) -> str:
    """The text in a content field, whether that is a string, typed parts or null."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        return text_of(content.get("text")) if content.get("type", "text") in ("text", "output_text") else ""
    return "" if content is None else valid_unicode(str(content))


def tool_call(name: Any, arguments: Any, id: Any = "", opaque: Any = None) -> ToolCall:
    """A call whose arguments came as an object, as JSON encoded once or twice, or not at all."""
    name = text_of(name).partition("<|")[0].strip().removeprefix("functions.")  # gpt-oss leaks its markup here
    value = arguments
    try:
        while isinstance(value, str) and value.strip():
            value = DECODER.decode(value)
        if value and not isinstance(value, dict | str):
            raise ValueError("it is another kind of value")
        value = json.loads(valid_unicode(json.dumps(value, ensure_ascii=False))) if isinstance(value, dict) else {}
    except (ValueError, RecursionError) as error:
        written = valid_unicode(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        problem = f"The arguments are not a JSON object ({error}): {clip(written, 200)}"
        return ToolCall(name, {}, text_of(id), problem, opaque, written)
    return ToolCall(name, value, text_of(id), opaque=opaque)


def thinking_tags(own_tag: str = "") -> dict[str, str]:
    return THINKING | {f"<{own_tag}>": f"</{own_tag}>"} if own_tag else THINKING


def split_reasoning(text: str, own_tag: str = "") -> tuple[str, str]:
    """Reasoning, and the rest. A tag that the answer only mentions stays where it is."""
    for opening, closing in thinking_tags(own_tag).items():
        thoughts = []
        while text.lstrip().startswith(opening):
            thought, _, text = text.lstrip().removeprefix(opening).partition(closing)
            thoughts.append(thought)
        if thoughts:
            return "".join(thoughts).strip(), text
    # Some chat templates write the opening tag themselves. A mention has quotes, or a sentence, around it.
    before, tag, after = text.partition("</think>")
    if not tag or "<think>" in before:
        return "", text
    quoted = before.endswith(("`", '"', "'")) or before.count("```") % 2 or before.startswith(('{"', '["'))
    in_sentence = before.endswith(" ") and (after[:1] in " .,;:)" or re.match(r"\n[a-z]", after))
    return ("", text) if quoted or in_sentence else (before.strip(), after)


def split_channels(text: str) -> tuple[str, str, tuple[ToolCall, ...]] | None:
    """The reasoning, the answer and the calls of a text that is written in channels."""
    if bare := _BARE_CHANNELS.fullmatch(text):
        return bare[1], bare[2], ()
    if not _CHANNELS.match(text):
        return None
    thoughts: list[str] = []
    answer = ""
    for header, body in _IN_CHANNEL.findall(text):
        if recipient := re.search(r"to=([\w.-]+)", header):
            return "\n".join(thoughts), "", (tool_call(recipient[1], body),)  # what follows a call is invented
        if re.search(r"<\|channel\|>\s*final", header):
            answer = body
        else:
            thoughts.append(body)
    return "\n".join(thoughts), answer, ()


# What a reply really is, whatever its dress: reasoning or calls in its text, or an answer given as a call.

_OPENING = re.compile(r"\s*(?:```(?:json|xml|tool_call)?\s*)?(<tool_call>|<function=([\w.-]+)[>=(]*)?\s*")
_CLOSING = re.compile(r"\s*(?:</tool_call>|\)?>?</function>)?\s*(?:```(?!\w))?[\s,;]*")
_TAG = re.compile(r"(?:^|(?<=[.:!]))[ \t]*<(?:tool_call>|function=)", re.MULTILINE)
_QUOTING = re.compile(r"like this|for example|for instance|e\.g\.|would|could|syntax|format", re.IGNORECASE)
_INVENTED = re.compile(r"^Observation:|<tool_response>", re.MULTILINE)
_CALL_KEYS = {"name", "arguments", "parameters", "id", "type"}
_ANSWER_NAMES = {"json", "answer", "final", "finalanswer", "finalresult", "response", "output", "result", "assistant"}


def normalised(message: Message, request: ModelRequest, think_tag: str = "") -> Message:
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
    if re.search(BEGINNING, text) and (tagged := _tagged_calls(as_plain_calls(text, request.tools), tools)):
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


# The markup in which families of models write a call, each turned into the plain one: JSON in `<tool_call>`.

_NAME = r"(?P<name>[\w.-]+)"
# A call whose arguments are one JSON object, which is left for the reader of plain calls.
_WITH_JSON = (
    rf"\[TOOL_CALLS\]\s*{_NAME}(\[CALL_ID\]\w+)?(\[ARGS\])?(?=\s*\{{)",  # Mistral
    rf"<\|tool_call_begin\|>\s*{_NAME}(:\d+)?\s*<\|tool_call_argument_begin\|>",  # Kimi
    rf"<｜tool▁call▁begin｜>(function<｜tool▁sep｜>)?{_NAME}(<｜tool▁sep｜>|\s*```json)",  # DeepSeek
)
# SmolLM3 may reuse the tag in which it was shown its tools.
_IN_TOOLS_TAG = r'<tools>(\s*\{\s*"name":\s*"[\w.-]+",\s*"arguments":.*?)(?:</tools>|\Z)'
_OPENINGS = r"\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call\|>"
_WRAPPERS = (
    r"<\|tool_calls?_(section_)?(begin|end)\|>|<｜tool▁calls?▁(begin|end)｜>"
    r"|</?(minimax:tool_call|(｜DSML｜)?function_calls)>"
)
# A call with each argument in an element of its own: the pattern of the call, and that of an argument.
_WITH_ELEMENTS = (
    (  # Qwen
        rf"(<tool_call>\s*)?<function={_NAME}>(?P<body>\s*(<parameter=.*?)?)</function>(\s*</tool_call>)?",
        r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)",
    ),
    (  # GLM
        rf"<tool_call>\s*{_NAME}\s*(?P<body>(<arg_key>.*?)?)</tool_call>",
        r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
    (  # MiniMax and DeepSeek
        rf'<(｜DSML｜)?invoke name="{_NAME}">(?P<body>.*?)</(｜DSML｜)?invoke>',
        r'<(?:｜DSML｜)?parameter name="([^"]+)"[^<>]*>(.*?)</(?:｜DSML｜)?parameter>',
    ),
)
# Where any of these begins, for a stream to stop at.
BEGINNING = (
    r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|(?:python_tag|tool_call)|<｜(?:tool|DSML)|<invoke name="
    r"|<minimax:tool_call>|<function_calls>|<tools>"
)


def as_plain_calls(text: str, tools: Iterable[ToolSpec]) -> str:
    properties = {tool.name: tool.parameters.get("properties", {}) for tool in tools}
    text = re.sub(_IN_TOOLS_TAG, r"<tool_call>\1</tool_call>", text, flags=re.DOTALL)
    for pattern in _WITH_JSON:
        text = re.sub(pattern, r"<function=\g<name>>", text)
    for call, argument in _WITH_ELEMENTS:

        def as_json(found: re.Match[str], argument: str = argument) -> str:
            declared = properties.get(found["name"], {})
            written = re.findall(argument, found["body"], re.DOTALL)
            arguments = {key: _typed(value, declared.get(key)) for key, value in written}
            return f"<tool_call>{json.dumps({'name': found['name'], 'arguments': arguments})}</tool_call>"

        text = re.sub(call, as_json, text, flags=re.DOTALL)
    return re.sub(_WRAPPERS, "", re.sub(_OPENINGS, "<tool_call>", text))


def _typed(text: str, schema: Any) -> Any:
    """An element holds only text, so the parameter's declared type says what it means."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    types = str([option.get("type") for option in options if isinstance(option, dict)])
    literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    if "string" in types and not (literal == "null" and "null" in types):
        return text
    try:
        return json.loads(literal, strict=False)
    except (ValueError, RecursionError):
        return text


# Showing a reply's text as it arrives, while holding back whatever may be reasoning or a call.

_NOT_FOR_SHOW = re.compile(rf"\s*(?:{BEGINNING}|<tool_response>|</think>|<\|(?:end|return|call|start)\|>)")
# What may yet become a tag, or a character.
_UNFINISHED = re.compile(r"(?<!\s)\s*(?:<[\w/|｜:=]{0,18}|<invoke [a-z]*|\[[A-Z_]*|[\ud800-\udbff])?\Z")
_HIDDEN_CHANNELS = dict.fromkeys(("<|channel|>", "<|start|>", "to=functions."), "final<|message|>")


class Deltas:
    """What was held back for no reason is shown by `finish`."""

    def __init__(self, show: Callable[[str], None], has_tools: bool, think_tag: str = "") -> None:
        self._show, self._has_tools, self._after = show, has_tools, ""
        self._hidden = thinking_tags(think_tag) | _HIDDEN_CHANNELS  # how a hidden part opens, and how it ends
        self._held, self._stopped = "", False
        self._shown: list[str] = []

    def feed(self, text: str) -> None:
        if self._stopped:
            return
        self._held += text
        if not self._shown and not self._answer_has_begun():
            return
        tag = _NOT_FOR_SHOW.search(self._held)
        self._stopped = bool(tag)
        end = tag or _UNFINISHED.search(self._held)
        if end and end.start():
            self._shown.append(valid_unicode(self._held[: end.start()]))
            self._held = self._held[end.start() :]
            self._show(self._shown[-1])

    def _answer_has_begun(self) -> bool:
        """Drops what comes before the answer."""
        while True:
            if self._after and self._after not in self._held:
                self._held = self._held[-len(self._after) :]
                return False
            if self._after:
                self._held = self._held.partition(self._after)[2]
            self._held = self._held.lstrip()
            self._after = next((end for opening, end in self._hidden.items() if self._held.startswith(opening)), "")
            if not self._after:
                break
        if any(opening.startswith(self._held) for opening in self._hidden):
            return False
        self._stopped = self._has_tools and self._held.startswith(("{", "[", "`"))
        return not self._stopped

    def finish(self, content: str) -> None:
        shown = "".join(self._shown)
        if content != shown and (content.startswith(shown) or "</think>" in self._held):
            self._show(content.removeprefix(shown))
