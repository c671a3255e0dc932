"""`ask_user`: a tool with which an agent puts a question to a person."""

from __future__ import annotations

from typing import Any

from microcrew._core.calls import AskPerson
from microcrew._core.scheduler import Scope
from microcrew.tools import CompositeTool

_PARAMETERS = {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}


class _AskUser(CompositeTool):
    async def run_within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        async with scope.slot.lent():
            return await scope.perform(AskPerson(scope.path, arguments["question"], row=scope.group.row))


ask_user = _AskUser(
    "ask_user",
    "Ask the user for a detail that you need and don't have.",
    _PARAMETERS,
    lambda question: input(f"{question} "),
)
