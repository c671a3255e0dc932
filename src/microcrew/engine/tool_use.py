"""Using a tool: as one call at the seam, or as work on the engine's side that makes calls of its own."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from typing import Any

from microcrew.engine.calls import AskPerson, NeedsApproval, RunTool
from microcrew.engine.placeholders import input_of
from microcrew.engine.scheduler import run_node
from microcrew.engine.scope import Output, Scope, Stopped
from microcrew.graph.node import Node, NodeTool
from microcrew.records.attachment import Attachment
from microcrew.records.calls import ToolResult, after_edit, approves, changes_in, permission_for, refusal, unusable_edit
from microcrew.records.errors import ToolError
from microcrew.records.events import ToolFinished, ToolStarted
from microcrew.records.messages import ToolCall
from microcrew.records.values import is_secret, show
from microcrew.tools.tool import Tool

MAX_DEPTH = 5  # of agents calling agents


class EngineTool(Tool):
    """A tool that runs on the engine's side of the seam, so that the calls it makes are journalled one by one."""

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
        if not isinstance(tool, EngineTool | NodeTool):
            return await _at_the_seam(scope, tool, arguments, call.id)  # which reports its own end
        result = await _within_engine(scope, tool, tool.check(arguments), number)
    except ToolError as error:
        result = ToolResult(f"Error: {error}", failed=True)
    scope.emit(ToolFinished, call.id, call.name, result.text, result.failed, False, result.attachments)
    return result


async def _at_the_seam(scope: Scope, tool: Tool, arguments: dict[str, Any], call_id: str) -> ToolResult:
    environment, deps = scope.environment, scope.plan.deps
    wanted = [name for name in tool.run_inputs if name in environment.inputs and name not in deps]
    inputs = {name: environment.inputs[name] for name in wanted}
    call = RunTool(scope.path, tool.name, arguments, call_id, False, inputs, tool, deps, environment.row)
    call.was_approved = environment.approved
    if tool.approve:
        tool.check(call.given)  # Nobody is asked about a call that could not run.
        call.approve = await _needs_approval(scope, call)
    return await scope.perform(call)


async def _needs_approval(scope: Scope, call: RunTool) -> bool:
    assert call.tool
    if callable(call.tool.approve):
        return bool(await scope.perform(NeedsApproval(**vars(call))))
    return bool(call.tool.approve)


async def _within_engine(
    scope: Scope, tool: EngineTool | NodeTool, arguments: dict[str, Any], number: int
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
    inputs = {name: value for name, value in scope.environment.inputs.items() if name in used and not is_secret(value)}
    text = permission_for(tool.name, arguments)
    return AskPerson(scope.path, text, True, scope.environment.row, tool.name, arguments, inputs)


async def delegate(scope: Scope, node: Node, message: str, approved: bool = False) -> Any:
    """Run a node for the scope's own, with `message` as that input. Its failure is a `ToolError`."""
    outer = scope.environment
    if outer.depth >= MAX_DEPTH:
        raise ToolError(f"Agents may call each other at most {MAX_DEPTH} deep. Answer with what you have.")
    inputs = {**outer.inputs, "message": message}
    environment = replace(outer, inputs=inputs, turns=(), earlier=(), mapped=False, depth=outer.depth + 1, received={})
    environment.approved = outer.approved or approved
    # Numbered among the calls to this node alone, so that adding other calls does not move its journal.
    scope.delegated.append(node.name)
    inner = scope.numbered(scope.delegated.count(node.name), environment).enter(scope.plan.of(node))
    try:
        async with scope.slot.lent(), inner.slot:
            return (await run_node(inner, [Output(message)])).value
    except Stopped as stop:
        if stop.failures and not scope.world.halted:
            raise ToolError(str(stop)) from stop
        raise
