"""`Loop` and `Map`: groups that run their members more than once."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from microcrew.engine.node import Group
from microcrew.engine.scheduler import raise_if_stopped, run_members, side_by_side
from microcrew.engine.scope import Output, Scope, Section, Stopped, Upstream
from microcrew.engine.wiring import label_of, plain
from microcrew.records.errors import GraphError, NodeError
from microcrew.records.events import MapStarted, RoundFinished


class Loop(Group):
    """Repeats the nodes made inside until `until(their final output)` is true, or for `max_rounds`."""

    kind = "loop"

    def __init__(self, until: Callable[[Any], Any] | None = None, max_rounds: int = 3, name: str | None = None) -> None:
        self.until, self.max_rounds = plain(until, "until="), max_rounds
        super().__init__(name)

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        super()._check(inputs, incoming)
        if not (isinstance(self.max_rounds, int) and self.max_rounds >= 1):
            raise GraphError(f"{self.name!r} has max_rounds={self.max_rounds!r}. Give a whole number from 1 up.")
        if self.until is not None and not callable(self.until):
            raise GraphError(f"{self.name!r} has until={self.until!r}. Give a function of the final output.")

    def _note(self) -> str:
        rounds = f"{self.max_rounds} round{'s' * (self.max_rounds != 1)}"
        return f"until {label_of(self.until)}, at most {rounds}" if self.until else rounds

    async def _execute(self, scope: Scope, upstream: Upstream) -> Output:
        history: tuple[Section, ...] = ()
        final = None
        for number in range(1, self.max_rounds + 1):
            setting = replace(scope.setting, earlier=scope.setting.earlier + history, previous=final)
            final, each = await run_members(scope.numbered(number, setting), upstream)
            history += tuple((f"{name}, round {number}", value) for one in each for name, value in one.sections)
            satisfied = bool(self.until and self.until(final))
            scope.emit(RoundFinished, number, satisfied)
            if satisfied:
                break
        return Output(final, history)


class Map(Group):
    """Runs the nodes made inside once for each item, in parallel. The output is a list in the items' order.

    The items are the upstream list, or `over(upstream_output)`, or the run input that `over` names.
    """

    kind = "map"

    def __init__(self, over: Callable[..., Any] | str | None = None, name: str | None = None) -> None:
        self.over = plain(over, "over=")
        super().__init__(name)

    def _check(self, inputs: Collection[str], incoming: int) -> None:
        super()._check(inputs, incoming)
        if isinstance(self.over, str):
            if self.over not in inputs:
                raise GraphError(f"{self.name!r} maps over the input {self.over!r}. Pass it to run(), as a list.")
        elif self.over is not None and not callable(self.over):
            raise GraphError(f"{self.name!r} has over={self.over!r}. Give a function, or the name of a run input.")
        elif not incoming:
            raise GraphError(f"{self.name!r} has no items. Wire a node before it, or name a run input with over=.")

    def _note(self) -> str:
        return f"for each of {self.over}" if isinstance(self.over, str) else "for each item"

    def _inside(self, inputs: Collection[str], incoming: int) -> tuple[Collection[str], int]:
        return (*inputs, "item"), 1

    async def _execute(self, scope: Scope, upstream: Upstream) -> list[Any]:
        items = self._items(scope, [output.value for output in upstream if output])
        if not isinstance(items, list | tuple):
            raise NodeError(
                f"a map needs a list or a tuple, and got {type(items).__name__}. "
                "Give the agent before it output=list[...], or pick the list with over=."
            )
        scope.emit(MapStarted, len(items))
        ends = await scope.world.spread(scope, items)
        raise_if_stopped(ends, [None if isinstance(end, Stopped) else end for end in ends])
        return ends

    def _items(self, scope: Scope, outputs: list[Any]) -> Any:
        if isinstance(self.over, str):
            return scope.setting.inputs[self.over]
        if self.over:
            return self.over(*outputs)
        if len(outputs) != 1:
            raise NodeError(f"a map takes one list, and {len(outputs)} nodes before it ran. Join them with over=.")
        return outputs[0]


async def run_items(scope: Scope, items: Sequence[Any], first: int = 0) -> list[Any]:
    """Each item's output, or the `Stopped` in its place. The items are numbered from `first`."""

    async def run_item(number: int, item: Any) -> Any:
        setting = replace(scope.setting, inputs={**scope.setting.inputs, "item": item}, mapped=True)
        return (await run_members(scope.numbered(number, setting), [Output(item)])).final

    return await side_by_side(run_item(number, item) for number, item in enumerate(items, first))
