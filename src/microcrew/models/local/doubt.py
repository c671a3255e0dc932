"""Second looks at a call. A small model would rather invent an argument than ask, and rather ask than find it out."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from microcrew.models.exchange import with_discarded
from microcrew.models.local import grammar
from microcrew.models.local.layout import as_written
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall, ToolSpec
from microcrew.records.values import as_text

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

    form = grammar.for_same_or_question(written({}), [written({name: None}) for name in doubted])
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
    second = await rewrite({"grammar": grammar.for_another_tool(need, others)})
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
