"""Using a tool: as one call at the seam, or as a routine that makes calls of its own."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from microcrew.engine.scope import Scope
from microcrew.records.calls import Ask, ToolResult, ToolUse, approves, permission_for, refusal
from microcrew.records.codec import as_text
from microcrew.records.errors import ToolError
from microcrew.records.events import ToolFinished, ToolStarted
from microcrew.records.messages import ToolCall
from microcrew.tools.tool import Tool

if TYPE_CHECKING:
    from microcrew.engine.node import Node


class Routine(Tool):
    """A tool that runs on the engine's side of the seam, so that the calls it makes are journalled one by one."""

    node: Node | None = None  # the node that it runs, if any

    async def _within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        """Do the work as the caller's `number`th tool call. A `ToolError` goes to the model."""
        raise NotImplementedError


async def use_tool(scope: Scope, tools: dict[str, Tool], call: ToolCall, number: int) -> ToolResult:
    """The result of one call. Whatever is wrong with the call becomes an error result."""
    tool = tools.get(call.name)
    scope.emit(ToolStarted, call.id, call.name, call.arguments)
    try:
        if tool is None:
            raise ToolError(f"There is no tool named {call.name!r}. The tools are: {', '.join(tools)}.")
        if call.problem:
            raise ToolError(f"{call.problem} Call {call.name} again with valid JSON.")
        if isinstance(tool, Routine):
            result = await _follow(scope, tool, number, tool.check(call.arguments))
        else:
            if tool.approve:
                tool.check(call.arguments)  # nobody is asked about a call that could not run
            use = ToolUse(scope.path, call.name, call.arguments, call.id, tool.approve)
            performed: ToolResult = await scope.perform(use, tool)
            return performed  # the runtime reports it, knowing whether it was replayed
    except ToolError as error:
        result = ToolResult(f"Error: {error}", failed=True)
    scope.emit(ToolFinished, call.id, call.name, result.text, result.failed)
    return result


async def _follow(scope: Scope, routine: Routine, number: int, arguments: dict[str, Any]) -> ToolResult:
    if routine.approve:
        answer = await scope.perform(Ask(scope.path, permission_for(routine.name, arguments), approval=True))
        if not approves(answer):
            return refusal(answer)
    return ToolResult(as_text(await routine._within(scope, number, arguments)))
