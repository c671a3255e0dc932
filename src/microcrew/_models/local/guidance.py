"""One turn of the embedded model: it is held to a form in which it thinks first, and that form is read back."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from typing import Any

from microcrew._messages import Message, ModelRequest, Reply, ToolCall, ToolSpec
from microcrew._models.conversation import Send
from microcrew._models.local.files import DEFAULT
from microcrew._models.local.layout import about_tools, as_sent, as_written
from microcrew._models.replies import split_reasoning, tool_call
from microcrew._models.retry import with_discarded
from microcrew._values import as_text

_PARAGRAPHS = {"low": 2, "medium": 6, "high": 20}  # of thinking at most, for each level of `reasoning=`
_ROOM_FOR_THOUGHT = 256  # under this `max_tokens`, a thought that nobody asked for might crowd out the answer
_BEFORE_ANSWER = "\nAnswer: "


async def converse(call: ModelRequest, send: Send, model: str, reasoning: str | None, max_tokens: int | None) -> Reply:
    paragraphs = _PARAGRAPHS.get(reasoning or "", 0)
    extra: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": True}} if paragraphs else {}
    if about_tools(call):
        return await choose(call, send, extra, paragraphs, doubted=model in ("", DEFAULT))
    # Asked for a bare yes or no, a small model nearly always says yes.
    thought = bool(call.schema) and reasoning is None and (max_tokens or _ROOM_FOR_THOUGHT) >= _ROOM_FOR_THOUGHT
    if call.schema:
        extra["grammar"] = for_type(call.schema, paragraphs, thought)
    elif paragraphs:
        extra["grammar"] = for_text(paragraphs)
    if thought:
        return _read_thought(await send(as_sent(call), extra, _BEFORE_ANSWER))
    return await send(as_sent(call, thought=False), extra)


def _read_thought(reply: Reply) -> Reply:
    found = re.fullmatch(r"\s*Thought: ([^\n]*)\n+Answer: (.*)", reply.message.content, re.DOTALL)
    if not found:
        return reply
    return replace(reply, message=Message("assistant", found[2], reasoning=found[1].strip()))


# A turn with tools: the model says what it needs, and then calls a tool, asks a question or answers.

_BEFORE_CHOSEN_ANSWER = "\nTool: none\n"


async def choose(call: ModelRequest, send: Send, extra: dict[str, Any], paragraphs: int, doubted: bool) -> Reply:
    """A model that is `doubted` has its first call of a task looked at again."""

    async def write(fields: dict[str, Any]) -> Reply:
        return _read(await send(as_sent(call), fields, _BEFORE_CHOSEN_ANSWER), call)

    after_result = call.messages[-1].role == "tool"
    reply = await write(extra | {"grammar": for_tools(call.tools, paragraphs, after_result)})
    if doubted and not after_result:
        reply = await reconsidered(reply, call, write)
    return replace(reply, message=_call_or_question(reply.message, call.tools))


def _read(reply: Reply, call: ModelRequest) -> Reply:
    thinking, text = split_reasoning(reply.message.content)
    found = re.fullmatch(r"\s*Need: ([^\n]*)\nTool: ([\w-]+)\s(.*)", text, re.DOTALL)
    if reply.problem or not found:
        return reply
    need, name, rest = found.groups()
    reasoning = f"{need}\n{thinking or reply.message.reasoning.strip()}".strip()
    said = Message("assistant", rest) if name == "none" else _read_call(name, rest, call)
    return replace(reply, message=replace(said, reasoning=reasoning))


def _read_call(name: str, written: str, call: ModelRequest) -> Message:
    """The call without the optional arguments that it does not want, and as its text the question, if it has one."""
    arguments, _, question = written.partition("\nAsk: ")
    made, required = tool_call(name, arguments), required_by(name, call)
    given = {key: value for key, value in made.arguments.items() if value is not None or key in required}
    return Message("assistant", question, (replace(made, arguments=given),))


def _call_or_question(said: Message, tools: tuple[ToolSpec, ...]) -> Message:
    """A call that lacks a required argument is a question: by `ask_user` if the agent has it, else as its answer."""
    if not (said.tool_calls and said.content):
        return said
    if any(tool.name == "ask_user" for tool in tools):
        return replace(said, content="", tool_calls=(ToolCall("ask_user", {"question": said.content}),))
    return replace(said, tool_calls=())


# Second looks at a call. A small model would rather invent an argument than ask, and rather ask than find it out.

# Has the turn written again, with these fields in the request's body.
Rewrite = Callable[[dict[str, Any]], Awaitable[Reply]]

# In log odds. SmolLM3 prefers a value that it invents to null by less than this, and one that it works out by more.
_TILT_TO_NULL = 6


async def reconsidered(reply: Reply, request: ModelRequest, rewrite: Rewrite) -> Reply:
    """A turn that calls a tool. A required argument that it lacks is None, and the turn's text is then a question."""
    for look in (_was_it_given, _does_a_tool_give_it):
        if reply.message.tool_calls and reply.message.tool_calls[0].name != "ask_user":
            reply = await look(reply, request, rewrite)
    return reply


async def _was_it_given(first: Reply, request: ModelRequest, rewrite: Rewrite) -> Reply:
    said, (made,) = first.message, first.message.tool_calls
    doubted = _from_nowhere(made, request)
    if said.content or not doubted:
        return first

    def written(changes: dict[str, None]) -> str:
        again = replace(made, arguments=made.arguments | changes)
        return as_written(replace(said, tool_calls=(again,)), request.tools)

    form = for_same_or_question(written({}), [written({name: None}) for name in doubted])
    second = await rewrite({"grammar": form, "logit_bias": [[" null", _TILT_TO_NULL]]})
    return with_discarded(second, first.usage)


async def _does_a_tool_give_it(first: Reply, request: ModelRequest, rewrite: Rewrite) -> Reply:
    said, (made,) = first.message, first.message.tool_calls
    lacking = next((name for name, value in made.arguments.items() if value is None), "")
    others = [tool for tool in request.tools if lacking and _may_give(tool, lacking)]
    if not (said.content and others):
        return first
    want = said.reasoning.partition("\n")[0].partition(". ")[0].rstrip(".")
    need = f"{want}. {made.name} takes {lacking}. I have no {lacking}"
    second = await rewrite({"grammar": for_another_tool(need, others)})
    if _is_sound_call(second.message, request):
        return with_discarded(second, first.usage)
    return with_discarded(first, second.usage)


def _may_give(tool: ToolSpec, argument: str) -> bool:
    """Whether it speaks of the argument, and does not take it. Offered any tool, the model would call any."""
    speaks_of_it = set(_words(argument)) <= set(_words(f"{tool.name} {tool.description}"))
    return speaks_of_it and tool.name != "ask_user" and argument not in tool.parameters.get("properties", ())


def _is_sound_call(said: Message, request: ModelRequest) -> bool:
    return bool(said.tool_calls) and not said.content and not _from_nowhere(said.tool_calls[0], request)


def _from_nowhere(made: ToolCall, request: ModelRequest) -> list[str]:
    """The required arguments of which the conversation holds less than half the words."""
    known = {word for message in request.messages for word in _words(message.content)}

    def has_source(value: Any) -> bool:
        words = _words(as_text(value))
        return isinstance(value, bool) or 2 * sum(word in known for word in words) >= len(words)

    required = required_by(made.name, request)
    return [name for name, value in made.arguments.items() if name in required and not has_source(value)]


def required_by(name: str, request: ModelRequest) -> list[str]:
    return [key for tool in request.tools if tool.name == name for key in tool.parameters.get("required", ())]


def _words(text: str) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+", text.casefold())


# What a guided model may write, as grammars for llama.cpp.
#
# A typed answer goes through llguidance, which knows all of JSON Schema. Whatever may end in free text is GBNF, since
# llguidance never lets SmolLM2 end that.

# Strings have no \u escapes, which a small model gets wrong; it writes the letters themselves.
_JSON = r"""
value ::= string | number | boolean | null | array | object
string ::= "\"" ([^"\\] | "\\" ["\\nrt])* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,30})
number ::= integer ("." [0-9]{1,20})? ([eE] [-+]? [0-9]{1,3})?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (value (", " value)*)? "]"
object ::= "{" (string ": " value (", " string ": " value)*)? "}"
"""
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")
_NULL = {"type": "null"}
_NOT_NULL = r'[^ \n] | " "+ ([^n \n] | "n" [^u\n] | "nu" [^l\n])'
# After a result it says what it has, as in the lesson. If it names the tool instead, it goes on to call that again.
_TAKING_STOCK = r'([^.\n] | "." [^ \n]){1,160} ". " ("I have" | "That") [^\n]{1,120}'
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def for_tools(tools: Sequence[ToolSpec], paragraphs: int, after_result: bool) -> str:
    """What it needs, then either one of the tools with arguments of its types, or an answer."""
    choices = " | ".join([r'"none\n" .+', *map(_call, tools)])
    need = _TAKING_STOCK if after_result else r"[^\n]{1,240}"
    if not tools:
        need = '"nothing more."'
    return rf'root ::= {_thinking(paragraphs)} "Need: " {need} "\nTool: " ({choices}){_JSON}'


def for_same_or_question(written: str, lacking: Sequence[str]) -> str:
    """A turn as it was written, or else one of the `lacking` ones and a question.

    The model is tilted towards null here, and would fill its question with that word if it could.
    """
    questions = [rf'{_literal(turn)} "\nAsk: " [^n \n] ({_NOT_NULL})*' for turn in lacking]
    return f"root ::= {' | '.join([_literal(written), *questions])}"


def for_another_tool(need: str, tools: Sequence[ToolSpec]) -> str:
    """After the words that say what it lacks: a full stop, or the tool that gives that, and its call."""
    calls = [_literal(f", but {tool.name} gives it.\nTool: ") + " " + _call(tool) for tool in tools]
    return f'root ::= "Need: " {_literal(need)} ("." | {" | ".join(calls)}){_JSON}'


def for_text(paragraphs: int) -> str:
    return f"root ::= {_thinking(paragraphs)} .+"


def for_type(schema: dict[str, Any], paragraphs: int, thought: bool) -> str:
    """A value that fits the schema: after some paragraphs of thinking, or one line of thought, or at once."""
    words = schema.get("enum", [])
    if words and all(isinstance(word, str) for word in words):
        value = f"({' | '.join(map(_literal, words))})"
    else:
        value = "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE})
    opening = r'"Thought: " /[^\n]{1,400}/ /\n\n?/ "Answer: "' if thought else _thinking(paragraphs, "/")
    return f"%llguidance {{}}\nstart: {opening} {value}"


def _thinking(paragraphs: int, slash: str = "") -> str:
    """SmolLM3's own way to think. Unless its first word is given, it closes the block at once."""
    if not paragraphs:
        return ""
    return rf'"<think>\nOkay," {slash}([^<\n]([^<\n]|[<][^/\n])*[\n][\n]?){{1,{paragraphs}}}{slash} "</think>\n"'


def _call(tool: ToolSpec) -> str:
    """Every argument is written, since a small model that is free to skip them skips those that it was given.

    An unwanted one is null. So is a required one that it lacks, and it must then go on with a question.
    """
    required = tool.parameters.get("required", ())
    rules = tool.parameters.get("properties", {})
    nullable = {name: {"anyOf": [rule, _NULL]} for name, rule in rules.items()}
    whole = {name: rule if name in required else nullable[name] for name, rule in rules.items()}
    forms = [_arguments(tool, whole)]
    for lacking in (name for name in rules if name in required):
        forms.append(_arguments(tool, nullable | {lacking: _NULL}) + r' "\nAsk: " [^\n]+')
    return f"{_literal(tool.name + ' ')} ({' | '.join(forms)})"


def _arguments(tool: ToolSpec, rules: dict[str, Any]) -> str:
    all_written = {"properties": rules, "required": [*rules]} if rules else {}
    return _rule(tool.parameters | {"type": "object"} | all_written)


def _rule(schema: Any) -> str:
    """Names, types and enums are enforced. Finer rules are left to the tool, which reports a breach."""
    if not isinstance(schema, dict):
        return "value"
    kind = schema.get("type")
    if values := schema.get("enum"):
        return f"({' | '.join(_literal(json.dumps(value, ensure_ascii=False)) for value in values)})"
    if kind == "object" and (properties := schema.get("properties")):
        members = {
            name: f"{_literal(json.dumps(name, ensure_ascii=False) + ': ')} {_rule(rule)}"
            for name, rule in properties.items()
        }
        needed = ' ", " '.join(members.pop(name) for name in properties if name in schema.get("required", ()))
        optional = " ".join(f'(", " {member})?' for member in members.values())
        return (
            f'"{{" {needed} {optional} "}}"' if needed else f'"{{" (({" | ".join(members.values())}) {optional})? "}}"'
        )
    if kind == "object" and schema.get("properties") == {} and not schema.get("additionalProperties"):
        return '"{}"'
    if kind == "array":
        item = _rule(schema.get("items"))
        return f'"[" ({item} (", " {item})*)? "]"'
    if options := schema.get("anyOf"):
        return f"({' | '.join(map(_rule, options))})"
    return str(kind) if kind in _TYPES else "value"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
