"""One turn of the embedded model: it is held to a form in which it thinks first, and that form is read back."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from microcrew.models.local import grammar
from microcrew.models.local.files import DEFAULT
from microcrew.models.local.layout import about_tools, as_sent
from microcrew.models.reading import split_reasoning, tool_call
from microcrew.models.text_protocol import Send
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall, ToolSpec

_PARAGRAPHS = {"low": 2, "medium": 6, "high": 20}  # of thinking at most, for each level of `reasoning=`
_ROOM_FOR_THOUGHT = 256  # under this `max_tokens`, a thought that nobody asked for might crowd out the answer
_AFTER_NEED, _AFTER_THOUGHT = "\nTool: none\n", "\nAnswer: "  # where the answer begins
# SmolLM3 prefers an argument that it invents to null by under 6 in log odds, and one that it was given by over 10.
_DOUBT = 6


async def converse(call: ModelRequest, send: Send, model: str, reasoning: str | None, max_tokens: int | None) -> Reply:
    """One turn, which is always one request, as a budget counts it."""
    paragraphs = _PARAGRAPHS.get(reasoning or "", 0)
    extra: dict[str, Any] = {"chat_template_kwargs": {"enable_thinking": True}} if paragraphs else {}
    if about_tools(call):
        tilted = model in ("", DEFAULT) and bool(call.tools) and call.messages[-1].role == "user"
        extra["grammar"] = grammar.for_tools(call.tools, paragraphs, tilted)
        if tilted:
            extra["logit_bias"] = [[" null", _DOUBT]]
        return _read_choice(await send(as_sent(call), extra, _AFTER_NEED), call)
    # Asked for a bare yes or no, a small model nearly always says yes.
    thought = bool(call.schema) and reasoning is None and (max_tokens or _ROOM_FOR_THOUGHT) >= _ROOM_FOR_THOUGHT
    if call.schema:
        extra["grammar"] = grammar.for_type(call.schema, paragraphs, thought)
    elif paragraphs:
        extra["grammar"] = grammar.for_text(paragraphs)
    if thought:
        return _read_thought(await send(as_sent(call), extra, _AFTER_THOUGHT))
    return await send(as_sent(call, thought=False), extra)


def _read_thought(reply: Reply) -> Reply:
    found = re.fullmatch(r"\s*Thought: ([^\n]*)\n+Answer: (.*)", reply.message.content, re.DOTALL)
    if not found:
        return reply
    return replace(reply, message=Message("assistant", found[2], reasoning=found[1].strip()))


def _read_choice(reply: Reply, call: ModelRequest) -> Reply:
    thinking, text = split_reasoning(reply.message.content)
    found = re.fullmatch(r"\s*Need: ([^\n]*)\nTool: ([\w-]+)\s(.*)", text, re.DOTALL)
    if reply.problem or not found:
        return reply
    need, name, rest = found.groups()
    reasoning = f"{need}\n{thinking or reply.message.reasoning.strip()}".strip()
    said = Message("assistant", rest) if name == "none" else _call_or_question(name, rest, call.tools)
    return replace(reply, message=replace(said, reasoning=reasoning))


def _call_or_question(name: str, written: str, tools: tuple[ToolSpec, ...]) -> Message:
    """A call that lacks a required argument is a question: by `ask_user` if the agent has it, else as its answer."""
    arguments, _, question = written.partition("\nAsk: ")
    if question:
        if not any(tool.name == "ask_user" for tool in tools):
            return Message("assistant", question)
        return Message("assistant", tool_calls=(ToolCall("ask_user", {"question": question}),))
    made = tool_call(name, arguments)
    required = [key for tool in tools if tool.name == name for key in tool.parameters.get("required", ())]
    given = {key: value for key, value in made.arguments.items() if value is not None or key in required}
    return Message("assistant", tool_calls=(replace(made, arguments=given),))
