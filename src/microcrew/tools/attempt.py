"""Calling a tool's function for a model, which is told of a failure instead of being stopped by it."""

from __future__ import annotations

import asyncio
import inspect
import itertools
import re
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from microcrew import bridge
from microcrew.records.attachment import Attachment
from microcrew.records.calls import ToolResult
from microcrew.records.errors import ToolError, describe
from microcrew.records.values import is_secret, show, valid_unicode, without

MAX_ITEMS = 100_000  # A tool may yield this many.
_CREDENTIAL = re.compile("token|key|secret|passw|auth|credential|cookie", re.IGNORECASE)


class Secrets(NamedTuple):
    """The texts that are blanked out of what a tool or a step says.

    A dependency such as a user's name may rightly be part of a result, so only a credential is taken out of those.
    """

    in_results: list[str]
    in_errors: list[str]

    @classmethod
    def among(cls, deps: Mapping[str, Any], inputs: Mapping[str, Any]) -> Secrets:
        marked = [str(value.get_secret_value()) for value in (*deps.values(), *inputs.values()) if is_secret(value)]
        texts = {name: value for name, value in deps.items() if isinstance(value, str)}
        credentials = [text for name, text in texts.items() if _CREDENTIAL.search(name)]
        return cls(marked + credentials, [*marked, *texts.values()])


class Attempt:
    """One call of a tool's function. It goes on after its time-out, so that a repeat can get its result."""

    def __init__(self, tool: Any, arguments: dict[str, Any], secrets: Secrets) -> None:
        self._tool, self._arguments, self._secrets = tool, arguments, secrets
        self._thread: Future[Any] | None = None
        self._work = asyncio.ensure_future(self._run())

    async def result(self, left_running: Callable[[Future[Any]], None] | None = None) -> ToolResult:
        """If this is cancelled and the function can't be stopped, `left_running` gets the result to come."""
        try:
            await asyncio.wait([self._work], timeout=self._tool.timeout)
        except asyncio.CancelledError:
            try:
                if self._work.cancel():
                    await asyncio.wait([self._work])
            finally:
                if left_running and (outcome := self._outcome_to_come()):
                    left_running(outcome)
            raise
        return self._work.result() if self._work.done() else self._tool.too_late

    def cancel(self) -> None:
        self._work.cancel()

    def _outcome_to_come(self) -> Future[Any] | None:
        if self._work.done() and not self._work.cancelled():  # It ended just as it was cancelled.
            ended: Future[Any] = Future()
            ended.set_result(self._work.result())
            return ended
        if self._thread:
            bridge.settle_after(self._thread, self._tool.timeout, self._tool.too_late)
        return self._thread

    async def _run(self) -> ToolResult:
        fn, reader = self._tool.fn, self._tool.reader
        try:
            if not inspect.iscoroutinefunction(fn):
                self._thread = bridge.start(self._call_blocking)
                return await self._finish(await bridge.result_of(self._thread))
            if reader.may_block:
                return await self._finish(fn(**await bridge.call(reader.read, self._arguments)))
            return await self._finish(fn(**reader.read(self._arguments)))
        except Exception as error:
            return self._failure(error)

    def _call_blocking(self) -> Any:
        """The result, or else the async work that the function has returned."""
        try:
            value = self._tool.fn(**self._tool.reader.read(self._arguments))
            if inspect.isawaitable(value) or isinstance(value, AsyncIterator):
                return value
            return self._shown(value)
        except Exception as error:
            return self._failure(error)

    async def _finish(self, value: Any) -> ToolResult:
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
            return await bridge.result_of(bridge.start(lambda: self._shown(value)))
        return self._shown(value)

    def _shown(self, value: Any) -> ToolResult:
        result = result_of(value)
        if not self._secrets.in_results:
            return result
        return replace(result, text=without(self._secrets.in_results, result.text))

    def _failure(self, error: Exception) -> ToolResult:
        return ToolResult(valid_unicode(f"Error: {without(self._secrets.in_errors, describe(error))}"), failed=True)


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
