"""Turning whatever was given as `tools=` into tools."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Iterator
from typing import Any

from microcrew.records.errors import ToolError
from microcrew.tools.tool import Tool, is_foreign, tool


def listed(tools: Any) -> list[Any]:
    """One or several tools as a list. Functions and nodes become tools; a toolkit is opened only when needed."""
    if tools is None:
        return []
    return [_adopt(item) for item in (tools if isinstance(tools, list | tuple) else [tools])]


def _adopt(item: Any) -> Any:
    if isinstance(item, Tool):
        return item
    if hasattr(type(item), "toolset") and hasattr(item, "as_tool"):  # a node
        return item.as_tool()
    if is_foreign(item):
        return tool(item)
    if hasattr(type(item), "tools") or "tools" in getattr(item, "__dict__", ()):
        if isinstance(item, type):
            raise ToolError(f"{item.__name__} is a toolkit's class. Give an instance: {item.__name__}(...).")
        return item
    if not callable(item):
        raise ToolError(f"{item!r} can't be a tool. Give a function, a Tool, a toolkit, an agent or a crew.")
    return tool(item)


def by_name(tools: list[Any]) -> dict[str, Tool]:
    """The tools on offer now. A toolkit's may change between rounds."""
    found: dict[str, Tool] = {}
    for one in _unpacked(tools):
        namesake = found.get(one.name)
        if namesake and namesake.fn != one.fn and one.named_after not in ("", namesake.named_after):
            one = _told_apart(one)
        first = found.setdefault(one.name, one)
        if first.fn != one.fn:
            raise ToolError(
                f"Two tools are named {one.name!r}. Rename one, with @tool(name=...) or a node's as_tool(name=...)."
            )
        if one.approve is True or not first.approve:  # Of one tool given twice, the one that asks more wins.
            found[one.name] = one
    return found


def _unpacked(tools: list[Any]) -> Iterator[Tool]:
    for index, item in enumerate(tools):
        item = tools[index] = _adopt(item)  # the list is public, and may have been added to
        if isinstance(item, Tool):
            yield item
        else:
            yield from _unpacked(list(item.tools))


def _told_apart(one: Tool) -> Tool:
    """A tool whose node's name differs from another's only in what services refuse, such as Chinese characters."""
    renamed = copy.copy(one)
    renamed.name = f"{one.name[:55]}_{zlib.crc32(ascii(one.named_after).encode()):08x}"
    return renamed
