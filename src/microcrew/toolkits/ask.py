"""`ask_user`: a tool with which an agent puts a question to a person."""

from __future__ import annotations

from typing import Any

from microcrew.engine.routine import Routine
from microcrew.engine.scope import Scope
from microcrew.records.calls import Ask

_PARAMETERS = {"type": "object", "properties": {"question": {"type": "string"}}, "required": ["question"]}


class _AskUser(Routine):
    async def _within(self, scope: Scope, number: int, arguments: dict[str, Any]) -> Any:
        scope.slot.give()  # others may work while the person thinks
        return await scope.perform(Ask(scope.path, arguments["question"]))


ask_user = _AskUser(
    "ask_user",
    "Ask the user for a detail that you need and don't have.",
    _PARAMETERS,
    lambda question: input(f"{question} "),
)
