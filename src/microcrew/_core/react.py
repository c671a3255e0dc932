"""The ReAct loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from microcrew._attachments import Attachment
from microcrew._core import prompts
from microcrew._core.calls import AskModel, AskPerson, NeedsApproval, RunTool
from microcrew._core.graph import Node, NodeTool
from microcrew._core.prompts import input_of
from microcrew._core.scheduler import Output, Scope, Stopped, gather_all, raise_if_stopped, run_node
from microcrew._messages import (
    Message,
    Reply,
    Task,
    ToolCall,
    ToolResult,
    after_edit,
    approves,
    changes_in,
    permission_for,
    refusal,
    unusable_edit,
)
from microcrew._values import clip, is_secret, show
from microcrew.errors import NodeError, ToolError
from microcrew.events import ToolFinished, ToolStarted
from microcrew.tools import Tool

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
            if rounds.repeats >= MAX_REPEATS:
                cause = "kept repeating the same tool call. Make the task clearer"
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
        results = [await uses[0]] if len(uses) == 1 else await gather_all(uses)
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
    scope.context.journal.retract(scope.path)
    lines = [f"{reply.model} {cause}, or use a stronger model. The transcript ends:"]
    for message in [*messages, reply.message][-6:]:
        calls = [f"{call.name}({call.arguments})" for call in message.tool_calls]
        said = " ".join([message.content, *calls]).strip()
        lines.append(f"  {message.role}: {clip(said, 200)}")
    return NodeError("\n".join(lines))


# Using a tool: as one journalled call, or as work that makes several of its own.

MAX_DEPTH = 5  # of agents calling agents


class CompositeTool(Tool):
    """A tool that runs as a node does, so that the calls it makes are journalled one by one."""

    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        """Do the work as the caller's `number`th tool call. A `ToolError` goes to the model."""
        raise NotImplementedError


async def use_tool(scope: Scope, tools: dict[str, Tool], call: ToolCall, number: int) -> ToolResult:
    """The result of one call. Whatever is wrong with the call becomes an error result."""
    tool = tools.get(call.name)
    hidden = tool.run_inputs if tool else {}
    arguments = {name: value for name, value in call.arguments.items() if name not in hidden}
    scope.emit(ToolStarted, call.id, call.name, arguments)
    try:
        if tool is None:
            raise ToolError(f"There is no tool named {call.name!r}. The tools are: {', '.join(tools)}.")
        if call.problem:
            raise ToolError(f"{call.problem} Call {call.name} again with valid JSON.")
        if not isinstance(tool, CompositeTool | NodeTool):
            return await _run_as_one_call(scope, tool, arguments, call.id)  # which reports its own end
        result = await _run_as_many_calls(scope, tool, tool.check(arguments), number)
    except ToolError as error:
        result = ToolResult(f"Error: {error}", failed=True)
    scope.emit(ToolFinished, call.id, call.name, result.text, result.failed, False, result.attachments)
    return result


async def _run_as_one_call(scope: Scope, tool: Tool, arguments: dict[str, Any], call_id: str) -> ToolResult:
    group, deps = scope.group, scope.plan.deps
    wanted = [name for name in tool.run_inputs if name in group.inputs and name not in deps]
    inputs = {name: group.inputs[name] for name in wanted}
    call = RunTool(scope.path, tool.name, arguments, call_id, False, inputs, tool, deps, group.row)
    call.was_approved = group.approved
    if tool.approve:
        tool.check(call.given)  # Nobody is asked about a call that could not run.
        call.approve = await _needs_approval(scope, call)
    return await scope.perform(call)


async def _needs_approval(scope: Scope, call: RunTool) -> bool:
    assert call.tool
    if callable(call.tool.approve):
        return bool(await scope.perform(NeedsApproval(**vars(call))))
    return bool(call.tool.approve)


async def _run_as_many_calls(
    scope: Scope, tool: CompositeTool | NodeTool, arguments: dict[str, Any], number: int
) -> ToolResult:
    changes = None
    approved = await _needs_approval(scope, RunTool(scope.path, tool.name, arguments, tool=tool))
    if approved:
        answer = await scope.perform(_approval_of(scope, tool, arguments))
        with suppress(ValueError):
            changes = changes_in(json.loads(answer))
        if changes is None and not approves(answer):
            return refusal(answer)
    if changes is not None:
        if unknown := changes.keys() - tool.parameters["properties"].keys():
            return unusable_edit(ToolError(f"{', '.join(sorted(unknown))} can't be changed."))
        arguments = tool.check(arguments | changes)
    if isinstance(tool, NodeTool):
        value = await delegate(scope, tool.node, arguments["message"], approved)
    else:
        value = await tool.run_within(scope, number, arguments)
    attachments: list[Attachment] = []
    result = ToolResult(show(value, attachments), attachments=tuple(attachments))
    return result if changes is None else after_edit(result, arguments)


def _approval_of(scope: Scope, tool: Tool, arguments: dict[str, Any]) -> AskPerson:
    """A yes for a node as a tool covers the inputs that this node will use, and no others."""
    plans = scope.plan.of(tool.node).with_tools() if isinstance(tool, NodeTool) else []
    used = {input_of(name) for plan in plans for name in (*plan.node.parameters(), *plan.node.placeholders())}
    used -= {"message", *scope.plan.deps}
    inputs = {name: value for name, value in scope.group.inputs.items() if name in used and not is_secret(value)}
    text = permission_for(tool.name, arguments)
    return AskPerson(scope.path, text, True, scope.group.row, tool.name, arguments, inputs)


async def delegate(scope: Scope, node: Node, message: str, approved: bool = False) -> Any:
    """Run a node for the scope's own, with `message` as that input. Its failure is a `ToolError`."""
    outer = scope.group
    if outer.depth >= MAX_DEPTH:
        raise ToolError(f"Agents may call each other at most {MAX_DEPTH} deep. Answer with what you have.")
    inputs = {**outer.inputs, "message": message}
    group = replace(outer, inputs=inputs, turns=(), earlier=(), mapped=False, depth=outer.depth + 1, received={})
    group.approved = outer.approved or approved
    # Numbered among the calls to this node alone, so that adding other calls does not move its journal.
    scope.delegated.append(node.name)
    inner = scope.numbered(scope.delegated.count(node.name), group).enter(scope.plan.of(node))
    try:
        async with scope.slot.lent(), inner.slot:
            return (await run_node(inner, [Output(message)])).value
    except Stopped as stop:
        if stop.failures and not scope.context.halted:
            raise ToolError(str(stop)) from stop
        raise
