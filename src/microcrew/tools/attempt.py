"""Calling a tool's function for a model, which is told of a failure instead of being stopped by it."""

from __future__ import annotations

import asyncio
import inspect
import itertools
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any

from microcrew import bridge
from microcrew.records.attachment import Attachment
from microcrew.records.calls import ToolResult
from microcrew.records.errors import ToolError, describe
from microcrew.records.showing import show, valid_unicode

if TYPE_CHECKING:
    from microcrew.tools.arguments import Arguments

MAX_ITEMS = 100_000  # that a tool may yield


async def attempt(
    name: str,
    fn: Callable[..., Any],
    reader: Arguments,
    arguments: dict[str, Any],
    timeout: float | None,
    left_running: Callable[[Future[Any]], None] | None = None,
) -> ToolResult:
    """If this is cancelled while the function blocks a thread, `left_running` gets the result to come."""
    too_late = ToolResult(f"Error: {name} gave no result within {timeout or 0:g} s.", failed=True)
    limit = asyncio.timeout(timeout)
    thread = None
    try:
        async with limit:
            if not inspect.iscoroutinefunction(fn):
                thread = bridge.start(lambda: _call(fn, reader, arguments))
                return await _finish(await bridge.result_of(thread))
            given = await bridge.call(reader.read, arguments) if reader.may_block else reader.read(arguments)
            return await _finish(fn(**given))
    except asyncio.CancelledError:
        if thread and left_running:
            bridge.settle_after(thread, timeout, too_late)
            left_running(thread)
        raise
    except Exception as error:
        return too_late if limit.expired() else _failure(error)


def _call(fn: Callable[..., Any], reader: Arguments, arguments: dict[str, Any]) -> Any:
    """The result, or else the async work that the function has returned."""
    try:
        value = fn(**reader.read(arguments))
        if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
            return value
        return result_of(value)
    except Exception as error:
        return _failure(error)


async def _finish(value: Any) -> ToolResult:
    with bridge.contained():
        if inspect.isawaitable(value):
            value = await value
        if isinstance(value, AsyncIterator):
            items = []
            async for item in value:
                items.append(item)
                _check_count(items)
            value = items
    if isinstance(value, Iterator):
        return await bridge.call(result_of, value)  # type: ignore[no-any-return]
    return result_of(value)


def result_of(value: Any) -> ToolResult:
    """What a model is shown of a tool's value."""
    if isinstance(value, ToolResult):
        return value
    if isinstance(value, Iterator):
        value = list(itertools.islice(value, MAX_ITEMS + 1))
        _check_count(value)
    attachments: list[Attachment] = []
    text = "Done." if value is None else show(value, attachments)
    return ToolResult(text, attachments=tuple(attachments))


def _check_count(items: list[Any]) -> None:
    if len(items) > MAX_ITEMS:
        raise ToolError(f"The tool gave more than {MAX_ITEMS:,} items. Ask it for fewer.")


def _failure(error: Exception) -> ToolResult:
    return ToolResult(valid_unicode(f"Error: {describe(error)}"), failed=True)
