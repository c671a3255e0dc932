"""`Human`: a person as a node."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from microcrew.engine import placeholders, prompts
from microcrew.engine.calls import AskPerson
from microcrew.engine.scope import Scope, Upstream
from microcrew.graph.node import Node
from microcrew.records.errors import GraphError, NodeError

MAX_TRIES = 10
_HINTS = {
    "boolean": "Answer yes or no.",
    "integer": "Answer with a whole number.",
    "number": "Answer with a number.",
    "string": "",
}


class Human(Node):
    """Shows a person its upstream outputs and the question. The output is their answer, read as `output`."""

    kind = "human"

    def __init__(self, name: str, question: str, *, output: Any = None) -> None:
        self.question, self.output = question, output
        self._typed = None
        if output is not None and output is not str:
            from microcrew.engine.typed import Typed

            self._typed = Typed(output)
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        mentioned = [placeholders.input_of(name) for name in self.placeholders()]
        sections = prompts.unmentioned(scope, mentioned) + prompts.handed_on(upstream)
        shown = [f"{sender}:\n{text}" for sender, text in prompts.as_shown(sections, [])]
        question = placeholders.fill(self.question, scope.environment.inputs, [])
        hint = self._hint()
        for _ in range(MAX_TRIES):
            async with scope.slot.lent():
                text = prompts.paragraphs(*shown, question, hint)
                answer = await scope.perform(AskPerson(scope.path, text, row=scope.environment.row))
            if not self._typed:
                return answer
            try:
                return await self._typed.read(scope, answer)
            except ValueError as error:
                hint = str(error).replace(self._typed.form, self._hint())  # which is worded for a person
        scope.world.retract(scope.path)
        raise NodeError(f"{MAX_TRIES} answers in a row could not be used. {hint}")

    def _hint(self) -> str:
        if not self._typed:
            return ""
        if self._typed.words:
            return self._typed.form
        return _HINTS.get(str(self._typed.schema.get("type")), self._typed.form)

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        if not isinstance(self.question, str):
            raise GraphError(f"{self.name!r} has question={self.question!r}. Give it text.")
        placeholders.validate(self.name, self.placeholders(), inputs)

    def placeholders(self) -> list[str]:
        return placeholders.find(self.question)

    def definition(self) -> dict[str, Any]:
        return {"question": self.question, "schema": self._typed.schema if self._typed else None}

    def tool_description(self) -> str:
        return f"Ask {self.name}, a person: {self.question}"
