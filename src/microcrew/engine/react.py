"""The ReAct loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from microcrew.engine import prompts
from microcrew.engine.routine import use_tool
from microcrew.engine.scheduler import raise_if_stopped, side_by_side
from microcrew.engine.scope import Scope
from microcrew.records.calls import ToolResult
from microcrew.records.codec import clip
from microcrew.records.errors import NodeError
from microcrew.records.messages import Message, ModelRequest, Reply, ToolCall
from microcrew.tools.tool import Tool

if TYPE_CHECKING:
    from microcrew.engine.typed import Typed

MAX_SLIPS = 3  # unusable replies in a row that are asked for again
MAX_REPEATS = 3  # nudges about a repeated call, before a final answer is asked for
MAX_RESULT = 16_000  # characters of a tool's result that the model is shown


async def react(scope: Scope, messages: list[Message], max_rounds: int, typed: Typed | None = None) -> Any:
    """Carry a conversation on to its answer, with the tools of the scope's node for up to `max_rounds` rounds."""
    work = _Work(scope, messages)
    known = rounds = slips = 0
    tools_on = True
    while True:
        tools = scope.plan.node._toolset() if tools_on else {}
        specs = tuple(tool.spec for tool in tools.values())
        call = ModelRequest(
            scope.path, tuple(messages), specs, typed.schema if typed and not tools else None, known, None, bool(typed)
        )
        known = len(messages)
        reply: Reply = await scope.perform(call, scope.plan.llm)
        said = reply.message

        if said.tool_calls and tools and not reply.problem:
            await work.act(said, tools)
            rounds, slips = rounds + 1, 0
            if rounds >= max_rounds or work.repeats >= MAX_REPEATS:
                messages.append(Message("user", prompts.FINAL))
                tools_on = False
            continue

        slip = reply.problem or (prompts.NO_TOOLS if said.tool_calls else "" if said.content else prompts.EMPTY)
        if not slip:
            try:
                answer = prompts.unwrapped(said.content)
                return typed.read(answer) if typed else answer
            except ValueError as error:
                slip, tools_on = str(error), False  # with the tools put away, the service can enforce the schema
        slips += 1
        still_calling = rounds and said.tool_calls and not tools
        if slips > MAX_SLIPS or still_calling:
            scope.world.retract(scope.path)
            raise NodeError(_given_up(reply, slip, rounds if still_calling else 0, messages))
        if said.content:
            messages.append(Message("assistant", said.content))
        messages.append(Message("user", f"{slip} {prompts.AGAIN}"))


class _Work:
    """An agent's tool calls so far."""

    def __init__(self, scope: Scope, messages: list[Message]) -> None:
        self.scope, self.messages = scope, messages
        self.ids: dict[str, None] = {}
        self.seen: list[tuple[str, dict[str, Any], ToolResult]] = []
        self.repeats = 0  # rounds in a row that brought nothing new

    async def act(self, said: Message, tools: dict[str, Tool]) -> None:
        """Run a reply's calls side by side, and add it and their results to the conversation."""
        first = len(self.ids) + 1
        calls = tuple(map(self.identified, said.tool_calls))
        uses = [use_tool(self.scope, tools, call, number) for number, call in enumerate(calls, first)]
        results = [await uses[0]] if len(uses) == 1 else await side_by_side(uses)
        raise_if_stopped(results)
        await self.scope.slot.take()
        self.messages.append(replace(said, tool_calls=calls))
        outcomes = [(call.name, call.arguments, result) for call, result in zip(calls, results, strict=True)]
        self.repeats = self.repeats + 1 if all(outcome in self.seen for outcome in outcomes) else 0
        self.seen += outcomes
        nudge = f"\n\n{prompts.REPEATED}" if self.repeats else ""
        for call, result in zip(calls, results, strict=True):
            text = clip(result.text, MAX_RESULT) + nudge
            self.messages.append(Message("tool", text, tool_call_id=call.id, name=call.name))

    def identified(self, call: ToolCall) -> ToolCall:
        """The call with an id that no other has, and that a replay gives it again."""
        number = len(self.ids)
        while not call.id or call.id in self.ids:
            number += 1
            call = replace(call, id=f"call_{number}")
        self.ids[call.id] = None
        return call


def _given_up(reply: Reply, slip: str, rounds: int, messages: list[Message]) -> str:
    if rounds:
        cause = f"was still calling tools after {rounds} rounds. Raise max_rounds, make the task clearer"
    else:
        cause = (
            f"gave {MAX_SLIPS + 1} unusable replies in a row. It was last told: {slip} Check max_tokens and the task"
        )
    lines = (
        f"  {m.role}: {clip(' '.join([m.content, *(f'{c.name}({c.arguments})' for c in m.tool_calls)]).strip(), 200)}"
        for m in [*messages, reply.message][-6:]
    )
    return "\n".join([f"{reply.model} {cause}, or use a stronger model. The transcript ends:", *lines])
