"""The ReAct loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any

from microcrew.engine import prompts
from microcrew.engine.calls import AskModel
from microcrew.engine.scheduler import raise_if_stopped, side_by_side
from microcrew.engine.scope import Scope
from microcrew.engine.tool_use import use_tool
from microcrew.records.calls import ToolResult
from microcrew.records.errors import NodeError
from microcrew.records.messages import Message, Reply, Task, ToolCall
from microcrew.records.values import clip
from microcrew.tools.tool import Tool

MAX_UNUSABLE = 3  # replies in a row that are asked for again
MAX_REPEATS = 3  # nudges about a repeated call, before a final answer is asked for
MAX_RESULT = 16_000  # characters of a tool's result that the model is shown


class Rejected(Exception):
    """An answer goes back to the model with this message. It is `malformed` if it does not even fit its type."""

    def __init__(self, message: str, malformed: bool = False) -> None:
        super().__init__(message)
        self.malformed = malformed


async def _as_it_is(answer: str) -> str:
    return answer


async def react(
    scope: Scope,
    messages: list[Message],
    max_rounds: int,
    accept: Callable[[str], Awaitable[Any]] = _as_it_is,
    schema: dict[str, Any] | None = None,
    task: Task | None = None,
) -> Any:
    """Carry a conversation on to its answer, with the tools of the scope's node for up to `max_rounds` rounds.

    `accept` turns an answer into the output, or raises `Rejected`.
    """
    rounds = _ToolRounds(scope, messages)
    known = unusable = 0
    may_call = offer_tools = True
    while True:
        tools = scope.plan.node.toolset() if may_call else {}
        offered = tuple(tool.spec for tool in tools.values()) if offer_tools else ()
        enforced = None if offered else schema
        request = AskModel(scope.path, tuple(messages), offered, enforced, known, task, schema, llm=scope.plan.llm)
        known = len(messages)
        reply = await scope.perform(request)
        said = reply.message

        if said.tool_calls and tools and not reply.problem:
            await rounds.act(said, tools)
            unusable, offer_tools = 0, True
            if rounds.count >= max_rounds or rounds.repeats >= MAX_REPEATS:
                messages.append(Message("user", prompts.FINAL))
                may_call = False
            continue

        problem = _problem_with(reply)
        if not problem:
            try:
                return await accept(said.content)
            except Rejected as rejection:
                problem = str(rejection)
                if rejection.malformed:
                    offer_tools = False  # with the tools put away, the service can enforce the schema

        unusable += 1
        if said.tool_calls and not may_call:
            cause = f"was still calling tools after {rounds.count} rounds. Raise max_rounds, make the task clearer"
            raise _give_up(scope, reply, cause, messages)
        if unusable > MAX_UNUSABLE:
            cause = f"gave {unusable} unusable replies in a row. It was last told: {problem}"
            raise _give_up(scope, reply, f"{cause} Check max_tokens and the task", messages)
        if said.content:
            messages.append(Message("assistant", said.content))
        messages.append(Message("user", f"{problem} {prompts.AGAIN}"))


def _problem_with(reply: Reply) -> str:
    """Why a reply whose calls were not run is no answer either, or ""."""
    if reply.problem:
        return reply.problem
    if reply.message.tool_calls:
        return prompts.NO_TOOLS
    return "" if reply.message.content else prompts.EMPTY


class _ToolRounds:
    """An agent's tool calls so far."""

    def __init__(self, scope: Scope, messages: list[Message]) -> None:
        self.scope, self.messages = scope, messages
        self.count = 0
        self.repeats = 0  # rounds in a row that brought nothing new
        self.ids: set[str] = set()
        self.seen: dict[tuple[str, ToolResult], list[dict[str, Any]]] = {}  # the arguments that gave each result

    async def act(self, said: Message, tools: dict[str, Tool]) -> None:
        """Run a reply's calls side by side, and add it and their results to the conversation."""
        first = len(self.ids) + 1
        calls = tuple(map(self.identified, said.tool_calls))
        uses = [use_tool(self.scope, tools, call, number) for number, call in enumerate(calls, first)]
        results = [await uses[0]] if len(uses) == 1 else await side_by_side(uses)
        raise_if_stopped(results)
        outcomes = list(zip(calls, results, strict=True))
        nothing_new = all(call.arguments in self.seen.get((call.name, result), ()) for call, result in outcomes)
        self.count += 1
        self.repeats = self.repeats + 1 if nothing_new else 0
        self.messages.append(replace(said, tool_calls=calls))
        for call, result in outcomes:
            self.seen.setdefault((call.name, result), []).append(call.arguments)
            text = clip(result.text, MAX_RESULT)
            if self.repeats:
                text += f"\n\n{prompts.REPEATED}"
            answer = Message("tool", text, tool_call_id=call.id, name=call.name, attachments=result.attachments)
            self.messages.append(answer)

    def identified(self, call: ToolCall) -> ToolCall:
        """The call with an id that no other has, and that a replay gives it again."""
        number = len(self.ids)
        while not call.id or call.id in self.ids:
            number += 1
            call = replace(call, id=f"call_{number}")
        self.ids.add(call.id)
        return call


def _give_up(scope: Scope, reply: Reply, cause: str, messages: list[Message]) -> NodeError:
    scope.world.retract(scope.path)
    lines = [f"{reply.model} {cause}, or use a stronger model. The transcript ends:"]
    for message in [*messages, reply.message][-6:]:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        said = " ".join([message.content, *calls]).strip()
        lines.append(f"  {message.role}: {clip(said, 200)}")
    return NodeError("\n".join(lines))
