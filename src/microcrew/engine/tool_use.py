"""Using a tool: as one call at the seam, or as work on the engine's side that makes calls of its own."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from microcrew.engine.calls import AskPerson, RunTool
from microcrew.engine.scheduler import run_node
from microcrew.engine.scope import Output, Scope, Stopped
from microcrew.graph.node import Node, NodeTool
from microcrew.graph.plan import make_plan
from microcrew.records.calls import ToolResult, approves, permission_for, refusal
from microcrew.records.errors import ToolError
from microcrew.records.events import ToolFinished, ToolStarted
from microcrew.records.messages import ToolCall
from microcrew.records.showing import show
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
    given = scope.environment.inputs
    inputs = {name: given[name] for name in tool.run_inputs if name in given}
    if tool.approve:
        tool.check(arguments | inputs)  # nobody is asked about a call that could not run
    return await scope.perform(RunTool(scope.path, tool.name, arguments, call_id, tool.approve, inputs, tool))


async def _within_engine(
    scope: Scope, tool: EngineTool | NodeTool, arguments: dict[str, Any], number: int
) -> ToolResult:
    if tool.approve:
        answer = await scope.perform(AskPerson(scope.path, permission_for(tool.name, arguments), is_approval=True))
        if not approves(answer):
            return refusal(answer)
    if isinstance(tool, NodeTool):
        value = await delegate(scope, tool.node, arguments["message"])
    else:
        value = await tool.run_within(scope, number, arguments)
    attachments: list[Any] = []
    text = show(value, attachments)
    return ToolResult(text, attachments=tuple(attachments))


async def delegate(scope: Scope, node: Node, message: str) -> Any:
    """Run a node for the scope's own, with `message` as that input. Its failure is a `ToolError`."""
    outer = scope.environment
    if outer.depth >= MAX_DEPTH:
        raise ToolError(f"Agents may call each other at most {MAX_DEPTH} deep. Answer with what you have.")
    inputs = {**outer.inputs, "message": message}
    environment = replace(outer, inputs=inputs, turns=(), earlier=(), mapped=False, depth=outer.depth + 1, received={})
    # Numbered among the calls to this node alone, so that adding other calls does not move its journal.
    scope.delegated.append(node.name)
    inner = scope.numbered(scope.delegated.count(node.name), environment).enter(make_plan(node, scope.plan.llm))
    try:
        async with scope.slot.lent(), inner.slot:
            return (await run_node(inner, [Output(message)])).value
    except Stopped as stop:
        if stop.failures and not scope.world.halted:
            raise ToolError(str(stop)) from stop
        raise
