"""Guiding a small model: it is shown examples, says what it needs before it acts, and is held to JSON Schemas.

docs/reference/local-model.md explains each rule, and benchmarks/small_models.md says what they are worth.
"""

from __future__ import annotations

import functools
import itertools
import json
import math
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import replace
from importlib.resources import files
from typing import Any

from microcrew._messages import Message, ModelRequest, Reply, Task, ToolSpec, Usage
from microcrew._models.conversation import Send
from microcrew._models.formats import alternating
from microcrew._models.llm import Endpoint
from microcrew._models.replies import DECODER, split_reasoning, tool_call
from microcrew._models.retry import with_discarded
from microcrew._values import as_text

REMINDER = "\n\nThe task was: "
ANSWER = "Answer."
THINK_FIRST = 'Reply in JSON: a short "thought" on the facts that decide it, and then the "answer".'
THINK_ALONE = 'Before you answer, reply in JSON with a "thought" in which you work it out step by step.'
NOTHING_DONE = "No tool was called, so nothing was done."

THOUGHT: dict[str | None, int] = {"low": 800, "medium": 2400, "high": 6000}  # Characters, for each `reasoning=`.
ROOM_FOR_THOUGHT = 256  # Under this `max_tokens`, a thought that nobody asked for might crowd out the answer.
SURE = 0.75  # A model finds a value that it has worked out more likely than this, and one that it invents less.


_TEXT = {"type": "string"}
# After a result it starts from the task. Left free, it names the tool there, and then calls it again.
_TAKING_STOCK = _TEXT | {"pattern": r'^The task asks [^"\\\n]{1,220}$'}
_ASK = ToolSpec("ask_user", "", {"properties": {"question": _TEXT}, "required": ["question"]})
_DEEDS = "added|booked|deleted|marked|noted|paid|recorded|remembered|removed|saved|scheduled|sent|stored"
_CLAIM = rf"(?i)(^|\bI( have|'ve)? |\bha(s|ve) been )(\w+ly |now )?({_DEEDS})\b|\bI( will|'ll) (remember|keep that)"


async def guided_reply(request: ModelRequest, send: Send, endpoint: Endpoint) -> Reply:
    """One turn. It may take several requests, which count as one."""
    llm, turn = endpoint.llm, _Turn(request, send)
    may_think = llm.reasoning is None and (llm.max_tokens or ROOM_FOR_THOUGHT) >= ROOM_FOR_THOUGHT
    try:
        if endpoint.provider.embedded and llm.reasoning in THOUGHT:  # Other servers take the setting themselves.
            await turn.choose(_object({"thought": _TEXT | {"maxLength": THOUGHT[llm.reasoning]}}), THINK_ALONE)
        if request.tools:
            reply = await turn.call_or_answer()
        elif request.schema and may_think and not _has_used_tools(request):
            reply = await turn.typed_answer(request.schema)
        else:
            reply = await turn.answer()
    except _Unreadable:
        reply = turn.replies[-1]
    return with_discarded(reply, sum((earlier.usage for earlier in turn.replies[:-1]), Usage()))


class _Unreadable(Exception):
    """The model's JSON was cut off, or its server held it to no schema."""


class _Turn:
    def __init__(self, request: ModelRequest, send: Send) -> None:
        self.request, self.send = request, send
        self.messages = list(laid_out(request).messages)
        self.replies: list[Reply] = []
        self.tokens: list[dict[str, Any]] = []  # Those of its latest JSON, each with its `logprob`.
        self.thought = ""

    async def call_or_answer(self) -> Reply:
        tools = {tool.name: tool for tool in self.request.tools}
        steps = [_step("none"), *map(_call, tools.values())]
        for form in steps if self.request.messages[-1].role == "tool" else ():
            form["properties"]["need"] = _TAKING_STOCK
        step = await self.choose(_one_of(*steps), "Go on." if self.replies else "")  # It may have thought first.
        if lacking := self._lacking(step):
            sources = [tool for tool in tools.values() if _may_give(tool, lacking)]
            told = " ".join([f"Nothing here gives {lacking}.", *(f"{tool.name} may give it." for tool in sources)])
            step = await self.choose(_one_of(*map(_call, sources), _call(_ASK)), told)
        if lacking := self._lacking(step):
            step = await self.choose(_call(_ASK), f"Nothing here gives {lacking}.")

        if step["tool"] == "none":
            return self._without_false_claim(await self.answer())
        if step["tool"] == _ASK.name and _ASK.name not in tools:
            return self._said(step["arguments"].get("question", ""))
        given = {name: value for name, value in step["arguments"].items() if value is not None}
        return self._said("", tool_calls=(tool_call(step["tool"], given),))

    async def typed_answer(self, schema: dict[str, Any]) -> Reply:
        """It follows a thought, since a small model says yes to nearly any bare question."""
        is_shown_how = self.request.task and self.request.task.lesson
        form = _object({"thought": _TEXT | {"maxLength": 400}, "answer": schema})
        return self._said(_json((await self.choose(form, "" if is_shown_how else THINK_FIRST))["answer"]))

    async def answer(self) -> Reply:
        """It is written outside any JSON string, which a small model would end at its first quotation mark."""
        if _has_used_tools(self.request) and not self.replies:
            self.messages.append(_written("nothing more.", "none"))
        told = ANSWER if self.messages[-1].role == "assistant" else ""
        reply = await self._send(self.request.answer_schema or self.request.schema, told, None)
        return replace(reply, message=replace(reply.message, reasoning=self.thought or reply.message.reasoning))

    async def choose(self, schema: dict[str, Any], told: str = "") -> dict[str, Any]:
        """The JSON object that the model writes."""
        self.tokens = []
        text = split_reasoning((await self._send(schema, told, self.tokens)).message.content)[1].strip()
        try:
            chosen: dict[str, Any] = {**DECODER.decode(text)}
        except (ValueError, TypeError):
            raise _Unreadable from None
        has_its_keys = any({*chosen} == {*form["required"]} for form in schema.get("anyOf", [schema]))
        if not (has_its_keys and isinstance(chosen.get("arguments", {}), dict)):
            raise _Unreadable
        self.thought = chosen.get("thought") or chosen.get("need", "")
        self.messages.append(Message("assistant", text))
        return chosen

    async def _send(self, schema: dict[str, Any] | None, told: str, tokens: list[Any] | None) -> Reply:
        self.messages += [Message("user", told)] if told else []
        request = replace(self.request, messages=alternating(self.messages), tools=(), schema=schema)
        extra = {"logprobs": True, "top_logprobs": 1} if self.request.tools and tokens is not None else {}
        self.replies.append(await self.send(request, extra, tokens))
        return self.replies[-1]

    def _said(self, text: str, **fields: Any) -> Reply:
        return replace(self.replies[-1], message=Message("assistant", text, reasoning=self.thought, **fields))

    def _without_false_claim(self, reply: Reply) -> Reply:
        """An answer that reports a deed with no call is sent back once. If the model insists, the user is told."""
        request, said = self.request, reply.message
        this_task = request.messages[request.task.position if request.task else 0 :]
        has_acted = any(message.role == "tool" and message.name != _ASK.name for message in this_task)
        if has_acted or request.answer_schema or not re.search(_CLAIM, said.content.strip()):
            return reply
        if any(message.content.startswith(NOTHING_DONE) for message in this_task):
            return replace(reply, message=replace(said, content=f"{said.content}\n\n(No tool was called for this.)"))
        return replace(reply, problem=f"{NOTHING_DONE} Call the tool that does it, or say that it is not done.")

    # A small model would rather invent an argument than ask for it, or find it out.

    def _lacking(self, step: dict[str, Any]) -> str:
        """The first required argument of a call that is null or made up."""
        for tool in self.request.tools:
            for name in tool.parameters.get("required", ()) if tool.name == step["tool"] != _ASK.name else ():
                if self._is_made_up(tool, name, step["arguments"]):
                    return str(name)
        return ""

    def _is_made_up(self, tool: ToolSpec, name: str, arguments: dict[str, Any]) -> bool:
        value, messages = arguments.get(name), self.request.messages
        if value is None:
            return True
        words = _words(as_text(value))
        uncalled = [other for other in self.request.tools if all(other.name != one.name for one in messages)]
        if len(words) <= 12 and any(words & _words(other.name) for other in uncalled if _may_give(other, name)):
            return True  # "The ISBN of Emma" only describes what a tool such as `find_isbn` would give.
        said = _words(" ".join(message.content for message in messages if message.role != "system"))
        others = [as_text(other) for key, other in arguments.items() if key != name and len(_words(as_text(other))) < 4]
        said -= _words(" ".join([tool.name, *others]))  # "Hello Nadia" says nothing that was given.
        has_source = any(len(word) > 3 or word.isdigit() for word in words & said)
        return not has_source and self._certainty_of(_json(value)) < SURE

    def _certainty_of(self, written: str) -> float:
        """How likely the model found a text that it has just written. It is 1 if the server does not say."""
        start = "".join(one["token"] for one in self.tokens).rfind(written)
        ends = itertools.accumulate(len(one["token"]) for one in self.tokens)
        within = (one for one, end in zip(self.tokens, ends, strict=True) if 0 <= start < end <= start + len(written))
        return math.exp(sum(one["logprob"] for one in within))


def _may_give(tool: ToolSpec, argument: str) -> bool:
    """Whether it speaks of the argument, and does not take it. Offered any tool, the model would call any."""
    speaks_of_it = _words(argument) <= _words(f"{tool.name} {tool.description}")
    return speaks_of_it and tool.name != _ASK.name and argument not in tool.parameters.get("properties", ())


def _words(text: str) -> set[str]:
    """A word counts by its first five letters, so that its other forms match it."""
    return {word if word.isdigit() else word[:5] for word in re.findall(r"\d+|[^\W\d_]+", text.casefold())}


# What the model may write.


def _object(properties: dict[str, Any]) -> dict[str, Any]:
    """The definitions of a recursive type move to the root, where its references look for them."""
    schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
    return schema | {key: named for rule in properties.values() for key, named in rule.items() if key == "$defs"}


def _one_of(*steps: dict[str, Any]) -> dict[str, Any]:
    return {"type": "object", "anyOf": steps}


def _step(tool: str, **more: Any) -> dict[str, Any]:
    return _object({"need": _TEXT | {"maxLength": 240}, "tool": {"const": tool}, **more})


def _call(tool: ToolSpec) -> dict[str, Any]:
    """Every argument is written, if only as null, since a small model that may skip them skips what it was given."""
    rules = {name: _plain(rule) for name, rule in tool.parameters.get("properties", {}).items()}
    if tool.name != _ASK.name:
        rules = {name: {"anyOf": [rule, {"type": "null"}]} for name, rule in rules.items()}
    return _step(tool.name, arguments=_object(rules) if "properties" in tool.parameters else {"type": "object"})


def _plain(rule: Any) -> dict[str, Any]:
    """Names, types and enums alone, which every server can enforce. The tool itself reports any other breach."""
    if not isinstance(rule, dict):
        return {}
    plain = {key: rule[key] for key in ("type", "enum", "required") if key in rule}
    if "items" in rule:
        plain["items"] = _plain(rule["items"])
    if "anyOf" in rule:
        plain["anyOf"] = [_plain(option) for option in rule["anyOf"]]
    if rule.get("properties"):
        plain["properties"] = {name: _plain(inner) for name, inner in rule["properties"].items()}
    return plain


# What the model is shown.


def laid_out(request: ModelRequest) -> ModelRequest:
    """The same request as plain messages, in the way that a small model follows best."""
    if request.tools or _has_used_tools(request):
        turns = [*_lesson(), *_with_tools(request)]
    else:
        turns = list(_without_tools(request))
    return replace(request, messages=alternating(turns), tools=())


def _has_used_tools(request: ModelRequest) -> bool:
    return any(message.role == "tool" for message in request.messages)


def _without_tools(request: ModelRequest) -> Iterator[Message]:
    """Context stands under plain headings. Shown tags, a small model answers in tags."""
    task, messages = request.task, list(request.messages)
    if task and task.context:
        pieces = [f"From {sender}:\n{text}" if sender else text for sender, text in task.context]
        messages[task.position] = replace(messages[task.position], content="\n\n".join([*pieces, f"Task: {task.text}"]))
    if task:
        messages[task.position : task.position] = task.lesson
    for message in messages:
        if message.role == "assistant" and message.content in (request.schema or {}).get("enum", ()):
            message = replace(message, content=_json(message.content))  # An example's word, as the next is to be.
        if request.schema and message.reasoning:  # An earlier answer follows its thought, as the next one is to.
            message = replace(
                message, content=f'{{"thought": {_json(message.reasoning)}, "answer": {message.content}}}'
            )
        yield message


def _with_tools(request: ModelRequest) -> Iterator[Message]:
    task = request.task or Task(len(request.messages), (), "")
    earlier, since = request.messages[: task.position], request.messages[task.position :]
    yield from (Message("user", message.content) for message in earlier if message.role == "system")
    yield Message("user", "\n".join(["Tools:", *(_signature(one) for one in request.tools if one.name != _ASK.name)]))
    # Earlier turns are only told. Shown as its own, an answer with no call would be a pattern to follow.
    for message in (message for message in earlier if message.role != "system" and message.content):
        speaker = {"user": "the user said", "assistant": "you said"}.get(message.role, f"{message.name} gave")
        yield Message("user", f"Earlier, {speaker}: {message.content}", attachments=message.attachments)

    reminder = REMINDER + textwrap.shorten(task.text, 300)
    yield from (replace(message, content=_quoted(task)) for message in since[:1])
    for message in since[1:]:
        if message.role == "assistant":
            yield from _as_written(message, request.tools)
        else:
            source = f"{message.name} gave: " if message.role == "tool" else ""
            yield Message("user", f"{source}{message.content}{reminder}", attachments=message.attachments)


def _quoted(task: Task) -> str:
    """Context stands as JSON strings, which the model can copy into an argument token for token."""
    pieces = [f"Text{f' from {_json(sender)}' if sender else ''}: {_json(text)}" for sender, text in task.context]
    return "\n\n".join([*pieces, f"Task: {task.text}"])


def _as_written(said: Message, tools: Sequence[ToolSpec]) -> Iterator[Message]:
    """A turn of this task, letter for letter as the model wrote it, so that the server need not read it again."""
    nulls = {tool.name: dict.fromkeys(tool.parameters.get("properties", ())) for tool in tools}
    need = said.reasoning[:240] or "an answer."
    for call in said.tool_calls:
        yield _written(need, call.name, arguments=nulls.get(call.name, {}) | call.arguments)
    if not said.tool_calls:
        yield from (_written(need, "none"), Message("user", ANSWER), Message("assistant", said.content))


def _written(need: str, tool: str, **more: Any) -> Message:
    return Message("assistant", _json({"need": need, "tool": tool, **more}))


def _signature(tool: ToolSpec) -> str:
    """A tool in about half the tokens of its JSON Schema, since reading the prompt is what takes the time."""
    arguments, notes = [], []
    for name, rule in tool.parameters.get("properties", {}).items():
        rule = dict(rule) if isinstance(rule, dict) else {}
        mark = "" if name in tool.parameters.get("required", ()) else "?"
        arguments.append(f"{name}{mark}: {rule.pop('type', 'any')}")
        if note := " ".join(filter(None, (rule.pop("description", ""), _json(rule) if rule else ""))):
            notes.append(f"  {name}: {note}")
    return "\n".join([f"- {tool.name}({', '.join(arguments)}): {tool.description}", *notes])


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


@functools.cache
def _lesson() -> list[Message]:
    text = files(__package__).joinpath("lesson.txt").read_text("utf-8")
    parts: list[Any] = re.split(r"^== (\w+)\n", text, flags=re.MULTILINE)
    return [Message(role, content.strip()) for role, content in zip(parts[1::2], parts[2::2], strict=True)]
