"""One turn of the embedded model: it is held to a form in which it thinks first, and that form is read back."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from microcrew.models.local import grammar
from microcrew.models.local.choosing import choose
from microcrew.models.local.files import DEFAULT
from microcrew.models.local.layout import about_tools, as_sent
from microcrew.models.text_protocol import Send
from microcrew.records.messages import Message, ModelRequest, Reply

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
        extra["grammar"] = grammar.for_type(call.schema, paragraphs, thought)
    elif paragraphs:
        extra["grammar"] = grammar.for_text(paragraphs)
    if thought:
        return _read_thought(await send(as_sent(call), extra, _BEFORE_ANSWER))
    return await send(as_sent(call, thought=False), extra)


def _read_thought(reply: Reply) -> Reply:
    found = re.fullmatch(r"\s*Thought: ([^\n]*)\n+Answer: (.*)", reply.message.content, re.DOTALL)
    if not found:
        return reply
    return replace(reply, message=Message("assistant", found[2], reasoning=found[1].strip()))
