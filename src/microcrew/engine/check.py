"""An agent's `check=`, as a function whose verdict the journal can keep."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

from microcrew import bridge
from microcrew.engine import prompts
from microcrew.engine.function import Function
from microcrew.records.errors import NodeError


def as_function(check: Callable[[Any], Any]) -> Function:
    """It gives None to accept an output, or else what the model is told."""

    async def objection_async(pending: Any) -> str | None:
        try:
            return _objection(await pending)
        except ValueError as error:
            return _objection(str(error))

    async def run_async(output: Any) -> str | None:
        return await objection_async(bridge.call(check, output))

    def run(output: Any) -> Any:
        try:
            verdict = check(output)
        except ValueError as error:
            verdict = str(error)
        return objection_async(verdict) if inspect.isawaitable(verdict) else _objection(verdict)

    return Function("check", run_async if inspect.iscoroutinefunction(check) else run, check=check)


def _objection(verdict: Any) -> str | None:
    if isinstance(verdict, str):
        told = f"{prompts.REJECTED} {verdict}".strip()
        return f"{told}." if told[-1].isalnum() else told
    if verdict is not None and verdict not in (True, False):
        raise NodeError(
            f"its check returned a {type(verdict).__name__}, which could mean yes or no. "
            "Return True or None to accept, and False or a text to send the answer back."
        )
    return None if verdict is None or verdict else prompts.REJECTED
