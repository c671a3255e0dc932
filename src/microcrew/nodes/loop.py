"""`Loop`: a group that runs its members again until their output is good."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from microcrew.engine.scheduler import run_members
from microcrew.engine.scope import Output, Scope, Section, Upstream
from microcrew.graph.edges import label_of, refuse_async
from microcrew.graph.node import Group
from microcrew.records.errors import GraphError
from microcrew.records.events import RoundFinished


class Loop(Group):
    """Repeats the nodes made inside until `until(their final output)` is true, or for `max_rounds`."""

    kind = "loop"

    def __init__(self, until: Callable[[Any], Any] | None = None, max_rounds: int = 3, name: str | None = None) -> None:
        self.until, self.max_rounds = refuse_async(until, "until="), max_rounds
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        outer = scope.environment
        history: tuple[Section, ...] = ()
        final = None
        for number in range(1, self.max_rounds + 1):
            environment = replace(outer, earlier=outer.earlier + history, previous=final)
            outputs = await run_members(scope.numbered(number, environment), upstream)
            final = outputs.final
            for output in outputs.each:
                history += tuple((f"{name}, round {number}", value) for name, value in output.sections)
            satisfied = bool(self.until and self.until(final))
            scope.emit(RoundFinished, number, satisfied)
            if satisfied:
                break
        return Output(final, history)

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        super().validate_inputs(inputs, incoming, deps)
        if not (isinstance(self.max_rounds, int) and self.max_rounds >= 1):
            raise GraphError(f"{self.name!r} has max_rounds={self.max_rounds!r}. Give a whole number from 1 up.")
        if self.until is not None and not callable(self.until):
            raise GraphError(f"{self.name!r} has until={self.until!r}. Give a function of the final output.")

    def definition(self) -> dict[str, Any]:
        return {"until": self.until, "max_rounds": self.max_rounds}

    def picture_note(self) -> str:
        rounds = "1 round" if self.max_rounds == 1 else f"{self.max_rounds} rounds"
        return f"until {label_of(self.until)}, at most {rounds}" if self.until else rounds
