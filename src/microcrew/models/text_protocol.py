"""Tools for models that have none: the schemas go into the prompt, and calls come back between tags."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from microcrew.records.calls import ModelCall
from microcrew.records.messages import Message, Reply

Send = Callable[[ModelCall, dict[str, Any]], Awaitable[Reply]]


def as_text_protocol(call: ModelCall) -> ModelCall:
    """The same request, with tools, calls and results written into plain messages."""
    messages: list[Message] = []
    for message in call.messages:
        if message.role == "tool":
            message = Message("user", f"<tool_response>\n{message.content}\n</tool_response>")
        elif message.tool_calls:
            calls = (json.dumps({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            message = Message("assistant", "\n".join(f"<tool_call>{text}</tool_call>" for text in calls))
        if messages and messages[-1].role == message.role:
            message = Message(message.role, f"{messages.pop().content}\n{message.content}")
        messages.append(message)
    if call.tools:
        own = messages.pop(0).content if messages[0].role == "system" else ""
        schemas = "\n".join(json.dumps(vars(tool)) for tool in call.tools)
        rules = (
            f"<tools>\n{schemas}\n</tools>\n"
            'To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>\n'
            "Its result comes back in <tool_response>."
        )
        messages.insert(0, Message("system", f"{own}\n\n{rules}".strip()))
    return replace(call, messages=tuple(messages), tools=())


async def converse(call: ModelCall, send: Send, constrain: bool) -> Reply:
    """One turn of a conversation with tools. `constrain` says that the server is our own llama.cpp."""
    return await send(as_text_protocol(call), {"stop": ["<tool_response>"]})
