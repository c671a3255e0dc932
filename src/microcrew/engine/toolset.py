"""Turning whatever was given as `tools=` into tools, nodes included."""

from __future__ import annotations

import re
from dataclasses import replace
from typing import Any

from microcrew.engine.node import Node
from microcrew.engine.plan import make_plan
from microcrew.engine.routine import Routine
from microcrew.engine.scheduler import run_node
from microcrew.engine.scope import Output, Scope, Stopped
from microcrew.records.errors import ToolError
from microcrew.tools.tool import Tool, tool

MAX_DEPTH = 5  # of agents calling agents
MESSAGE = {"type": "object", "properties": {"message": {"type": "string"}}, "required": ["message"]}


def listed(tools: Any) -> list[Any]:
    """One or several tools as a list. Functions and nodes become tools; a toolkit is opened only when needed."""
    several = isinstance(tools, list | tuple)
    return [_adopt(item) for item in (tools if several else [] if tools is None else [tools])]


def _adopt(item: Any) -> Any:
    if isinstance(item, Node):
        return item.as_tool()
    if isinstance(item, Tool) or hasattr(type(item), "tools") or "tools" in getattr(item, "__dict__", ()):
        if isinstance(item, type):
            raise ToolError(f"{item.__name__} is a toolkit's class. Give an instance: {item.__name__}(...).")
        return item
    if not callable(item):
        raise ToolError(f"{item!r} can't be a tool. Give a function, a Tool, a toolkit, an agent or a crew.")
    return tool(item)


def by_name(tools: list[Any]) -> dict[str, Tool]:
    """The tools on offer now. A toolkit's may change between rounds."""
    found: dict[str, Tool] = {}
    for index, item in enumerate(tools):
        item = tools[index] = _adopt(item)  # the list is public, and may have been added to
        for one in [item] if isinstance(item, Tool) else by_name(list(item.tools)).values():
            if found.setdefault(one.name, one).fn != one.fn:
                raise ToolError(f"Two tools are named {one.name!r}. Rename one, with @tool(name=...).")
    return found


def tool_name(text: str) -> str:
    """The nearest name that services accept."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", text).strip("_")[:64] or f"tool_{text.encode().hex()[:32]}"


class Delegate(Routine):
    """A node as a tool. It shares the caller's run: limit, budget, journal and events."""

    node: Node

    def __init__(self, node: Node, name: str | None, description: str) -> None:
        super().__init__(name or tool_name(node.name), description, MESSAGE, node._answer)
        self.node = node

    async def _within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        outer, message = scope.setting, arguments["message"]
        if outer.depth >= MAX_DEPTH:
            raise ToolError(f"Agents may call each other at most {MAX_DEPTH} deep. Answer with what you have.")
        inputs = {**outer.inputs, "message": message}
        setting = replace(outer, inputs=inputs, turns=(), earlier=(), mapped=False, depth=outer.depth + 1, received={})
        # Numbered among the calls to this node alone, so that adding other calls does not move its journal.
        scope.delegated.append(self.node.name)
        inner = scope.numbered(scope.delegated.count(self.node.name), setting).enter(
            make_plan(self.node, scope.plan.llm)
        )
        scope.slot.give()  # the caller only waits now; the ReAct loop takes it back
        try:
            return (await run_node(inner, [Output(message)])).value
        except Stopped as stop:
            if stop.failures and not scope.world.halted:
                raise ToolError(str(stop)) from stop
            raise
        finally:
            inner.slot.give()
