"""The ReAct loop: ask the model, run the tools that it calls, and go on until it answers."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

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
    ToolSpec,
    after_edit,
    approves,
    changes_in,
    permission_for,
    refusal,
    size,
    unusable_edit,
)
from microcrew._values import clip, is_secret, show
from microcrew.errors import NodeError, ToolError
from microcrew.events import Notice, ToolFinished, ToolStarted
from microcrew.tools import CompositeTool, Tool

if TYPE_CHECKING:
    from microcrew._core.window import Window

MAX_UNUSABLE = 3  # replies in a row that are asked for again
MAX_REPEATS = 3  # nudges about a repeated call, before a final answer is asked for


class Rejected(Exception):
    """An answer goes back to the model with this message. It is `malformed` if it does not even fit its type."""

    def __init__(self, message: str, malformed: bool = False) -> None:
        super().__init__(message)
        self.malformed = malformed


class Conversation:
    """An agent's messages. They get a `Window` only once they need one, so a short task loads none of that code."""

    def __init__(
        self,
        scope: Scope,
        messages: list[Message],
        task: Task | None = None,
        history: int = 0,
        tokens: int | None = None,
    ) -> None:
        """`history` is where the session's turns begin among the messages, and `tokens` the most for one request."""
        self.scope, self.messages, self.task, self._history, self._tokens = scope, messages, task, history, tokens
        self.window: Window | None = None
        self._sent = 0  # How many of the messages the last request held.
        self._unchanged = 0  # How many of those are still as they were.
        if task and (tokens or task.position > history):
            self._open_window()

    def _open_window(self) -> Window:
        from microcrew._core.window import Window

        assert self.task
        self.window = self.window or Window(self.scope, self.messages, self.task, self._history, self._tokens)
        return self.window

    def tools(self) -> dict[str, Tool]:
        tools = self.scope.plan.node.toolset()
        return tools | self.window.tools if self.window else tools

    async def make_room(self) -> None:
        assert self.window
        new = len(self.messages) - self._sent
        if await self.window.make_room(lambda: [tool.spec for tool in self.tools().values()]):
            self.task, self._unchanged = self.window.task, 0
            self._sent = max(len(self.messages) - new, 0)

    def request(self, tools: tuple[ToolSpec, ...], schema: dict[str, Any] | None) -> AskModel:
        """A service enforces a schema only in a request without tools."""
        messages, task = tuple(self.messages), self.task
        request = AskModel(self.scope.path, messages, tools, None if tools else schema, llm=self.scope.plan.llm)
        request.task, request.answer_schema, request.known = task, schema, self._unchanged
        request.reported = self._sent
        if task and not (self.window and self.window.is_exhausted):
            has_rounds = any(", round " in sender for sender, _ in task.context)
            request.can_shrink = has_rounds or len(messages) > self._history + 1
        self._sent = self._unchanged = len(messages)
        return request

    def was_too_large(self, request: AskModel, reply: Reply) -> bool:
        if self.window or reply.room:
            self._open_window().learn(reply, size(request.messages, request.tools))
        return bool(reply.room)

    def add_result(self, result: Message, note: str) -> None:
        if len(result.content) > prompts.MAX_RESULT:
            if self.task and self.scope.context.key_format >= 3:
                result = self._open_window().cut(result)
            else:  # A run that an earlier release began goes on with the prompts that it has paid for.
                result = replace(result, content=clip(result.content, prompts.MAX_RESULT))
        self.messages.append(replace(result, content=f"{result.content}\n\n{note}") if note else result)


async def _as_it_is(answer: str) -> str:
    return answer


async def react(
    scope: Scope,
    conversation: Conversation,
    max_rounds: int,
    accept: Callable[[str], Awaitable[Any]] = _as_it_is,
    schema: dict[str, Any] | None = None,
) -> Any:
    """Carry a conversation on to its answer, with the tools of the scope's node for up to `max_rounds` rounds.

    `accept` turns an answer into the output, or raises `Rejected`.
    """
    messages = conversation.messages
    rounds = _ToolRounds(scope, conversation)
    unusable = 0
    may_call = offer_tools = True
    while True:
        if conversation.window:
            await conversation.make_room()
        tools = conversation.tools() if may_call else {}
        request = conversation.request(tuple(tool.spec for tool in tools.values()) if offer_tools else (), schema)
        reply = await scope.perform(request)
        if conversation.was_too_large(request, reply):
            continue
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
                output = await accept(said.content)
            except Rejected as rejection:
                problem = str(rejection)
                if rejection.malformed:
                    offer_tools = False  # with the tools put away, the service can enforce the schema
            else:
                if not may_call:
                    scope.context.totals[scope.path].cut_short = True
                    scope.emit(
                        Notice, f"It was made to answer after {rounds.count} rounds, so its work may be unfinished."
                    )
                return output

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

    def __init__(self, scope: Scope, conversation: Conversation) -> None:
        self.scope, self.conversation = scope, conversation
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
        self.conversation.messages.append(replace(said, tool_calls=calls))
        for call, result in outcomes:
            self.seen.setdefault((call.name, result), []).append(call.arguments)
            answer = Message("tool", result.text, tool_call_id=call.id, name=call.name, attachments=result.attachments)
            self.conversation.add_result(answer, prompts.REPEATED if self.repeats else "")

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
    result = (
        value if isinstance(value, ToolResult) else ToolResult(show(value, attachments), attachments=tuple(attachments))
    )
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
    group = replace(
        outer, inputs=inputs, turns=(), histories={}, earlier=(), mapped=False, depth=outer.depth + 1, received={}
    )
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
