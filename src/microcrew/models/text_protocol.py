"""Tools for models that have none: the tools go into the prompt, and calls come back as tags in the reply's text."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Iterable
from dataclasses import replace
from typing import Any, Protocol

from microcrew.models.conversation import alternating
from microcrew.records.messages import Message, ModelRequest, Reply

_TAG_RULES = """To call a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>
Its result comes back in <tool_response>. When the task is done, or no tool fits it, answer in plain text."""


class Send(Protocol):
    """Sends one request, with `extra` in its body. Of a streamed reply, only what follows `after` is shown."""

    def __call__(self, call: ModelRequest, extra: dict[str, Any], /, after: str = "") -> Awaitable[Reply]: ...


async def converse(call: ModelRequest, send: Send) -> Reply:
    """One turn of a conversation with tools."""
    return await send(as_text_protocol(call), {"stop": ["<tool_response>"]})


def as_text_protocol(call: ModelRequest) -> ModelRequest:
    """The same request, with tools, calls and results written into plain messages."""
    return replace(call, messages=alternating(_tagged(call)), tools=())


def _tagged(call: ModelRequest) -> Iterable[Message]:
    yield from (message for message in call.messages if message.role == "system")
    if call.tools:
        schemas = "\n".join(_json(vars(tool)) for tool in call.tools)
        yield Message("system", f"<tools>\n{schemas}\n</tools>\n{_TAG_RULES}")
    for message in call.messages:
        if message.role == "tool":
            text = re.sub(r"<(?=\s*/?\s*tool_(?:response|call))", "&lt;", message.content, flags=re.IGNORECASE)
            yield Message("user", f"<tool_response>\n{text}\n</tool_response>", attachments=message.attachments)
        elif message.role != "system":
            calls = (_json({"name": c.name, "arguments": c.arguments}) for c in message.tool_calls)
            lines = [message.content, *(f"<tool_call>{text}</tool_call>" for text in calls)]
            yield Message(message.role, "\n".join(filter(None, lines)), attachments=message.attachments)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
