"""A conversation, laid out in the way that a small model follows best."""

from __future__ import annotations

import json
import textwrap
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from microcrew.models.conversation import alternating
from microcrew.models.local.lesson import LESSON, REMINDER
from microcrew.models.text_protocol import as_text_protocol
from microcrew.records.messages import Message, ModelRequest, Task, ToolSpec

_THINK_FIRST = (
    'Before that, write "Thought:" and one or two short sentences on the facts that decide it. '
    'Then write "Answer:" and the answer.'
)


def as_sent(call: ModelRequest, thought: bool = True) -> ModelRequest:
    """The same request as plain messages. With `thought`, a typed answer is asked to follow a line of thought."""
    if about_tools(call):
        turns = [*LESSON, *_with_tools(call)]
    else:
        laid_out = _with_lesson(_under_headings(call))
        turns = list(as_text_protocol(_with_thoughts(laid_out) if call.schema and thought else laid_out).messages)
    is_shown_how = call.task and call.task.lesson  # told as well, it would think in another way than it is shown
    if call.schema and thought and not is_shown_how:
        turns.append(Message("user", _THINK_FIRST))
    return replace(call, messages=alternating(turns), tools=(), schema=None)


def about_tools(call: ModelRequest) -> bool:
    """Also when its tools have been taken away, since without the grammar a small model goes on calling them."""
    has_used_tools = any(message.role == "tool" for message in call.messages)
    return bool(call.tools) or (has_used_tools and not call.schema)


def _with_lesson(call: ModelRequest) -> ModelRequest:
    if not call.task:
        return call
    before, rest = call.messages[: call.task.position], call.messages[call.task.position :]
    return replace(call, messages=(*before, *call.task.lesson, *rest))


def _with_thoughts(call: ModelRequest) -> ModelRequest:
    """Earlier answers follow their thought, as the next one is to."""
    messages = (
        replace(message, content=f"Thought: {message.reasoning}\nAnswer: {message.content}")
        if message.reasoning and not message.tool_calls
        else message
        for message in call.messages
    )
    return replace(call, messages=tuple(messages))


def _under_headings(call: ModelRequest) -> ModelRequest:
    """Context under plain headings. Shown tags, a small model answers in tags."""
    task = call.task
    if not (task and task.context):
        return call
    pieces = [f"From {sender}:\n{text}" if sender else text for sender, text in task.context]
    messages = list(call.messages)
    messages[task.position] = replace(messages[task.position], content="\n\n".join([*pieces, f"Task: {task.text}"]))
    return replace(call, messages=tuple(messages))


def _with_tools(call: ModelRequest) -> Iterator[Message]:
    """The conversation, in the manner of the lesson."""
    for message in call.messages:
        if message.role == "system":
            yield Message("user", message.content)
    yield Message("user", "\n".join(["Tools:", *map(_signature, call.tools)]))
    task, own = Task(0, (), ""), call.task
    for position, message in enumerate(call.messages):
        if message.role == "user":
            task = own if own and own.position == position else Task(position, (), message.content)
            yield Message("user", _quoted(task))
        elif message.role == "tool":
            yield Message("user", f"{message.name} gave: {message.content}{REMINDER}{textwrap.shorten(task.text, 300)}")
        elif message.role == "assistant":
            yield Message("assistant", as_written(message, call.tools))


def _quoted(task: Task) -> str:
    """Context as JSON strings, which the model can copy into an argument token for token; then the task."""
    pieces = []
    for sender, text in task.context:
        heading = f"Text from {_json(sender)}" if sender else "Text"
        pieces.append(f"{heading}: {_json(text)}")
    return "\n\n".join([*pieces, f"Task: {task.text}"])


def as_written(said: Message, tools: tuple[ToolSpec, ...]) -> str:
    """A turn of the model's, letter for letter as the grammar had it written, so that it is not read again."""
    nulls = {tool.name: dict.fromkeys(tool.parameters.get("properties", ())) for tool in tools}
    calls = [f"Tool: {one.name} {_json(nulls.get(one.name, {}) | one.arguments)}" for one in said.tool_calls]
    need = said.reasoning.partition("\n")[0]
    if calls:
        return "\n".join([f"Need: {need or 'a tool.'}", *calls])
    return f"Need: {need or 'nothing more.'}\nTool: none\n{said.content}"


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
