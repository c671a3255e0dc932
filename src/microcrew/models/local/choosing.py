"""A turn with tools: the model says what it needs, and then calls a tool, asks a question or answers."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from microcrew.models.local import grammar
from microcrew.models.local.doubt import reconsidered, required_by
from microcrew.models.local.layout import as_sent
from microcrew.models.reading import split_reasoning, tool_call
from microcrew.models.text_protocol import Send
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall, ToolSpec

_BEFORE_ANSWER = "\nTool: none\n"


async def choose(call: ModelRequest, send: Send, extra: dict[str, Any], paragraphs: int, doubted: bool) -> Reply:
    """A model that is `doubted` has its first call of a task looked at again."""

    async def write(fields: dict[str, Any]) -> Reply:
        return _read(await send(as_sent(call), fields, _BEFORE_ANSWER), call)

    after_result = call.messages[-1].role == "tool"
    reply = await write(extra | {"grammar": grammar.for_tools(call.tools, paragraphs, after_result)})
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
