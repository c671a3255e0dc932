"""`Map`: a group that runs its members once for each item of a list."""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from microcrew.engine.calls import Row
from microcrew.engine.prompts import ItemOutputs
from microcrew.engine.scheduler import raise_if_stopped, run_members
from microcrew.engine.scope import Output, Scope, Section, Stopped, Upstream
from microcrew.engine.slots import Slot
from microcrew.graph.edges import refuse_async
from microcrew.graph.node import LATER, Group
from microcrew.records.calls import address
from microcrew.records.errors import ConfigError, GraphError, ModelUnavailable, NodeError
from microcrew.records.events import ItemFinished, MapStarted


class Map(Group):
    """Runs the nodes made inside once for each item, in parallel. The output is a list in the items' order.

    The items are the upstream list, or `over(upstream_output)`, or the run input that `over` names.
    `tolerate` is how many of them may fail: an `int` is a count, and a `float` a share.
    """

    kind = "map"

    def __init__(
        self, over: Callable[..., Any] | str | None = None, name: str | None = None, *, tolerate: float = 0
    ) -> None:
        self.over, self.tolerate = refuse_async(over, "over="), tolerate
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        items = self._items(scope, [output.value for output in upstream if output])
        scope.emit(MapStarted, len(items))
        batch = Batch(
            items, numbered(await scope.world.rows(scope, items, self.over)), may_fail=self._may_fail(len(items))
        )
        ends = await scope.world.spread(scope, batch)
        outputs = [None if isinstance(end, Stopped) else end for end in ends]

        stops = [end for end in ends if isinstance(end, Stopped)]
        if batch.may_fail is None or batch.is_hopeless(stops) or scope.world.halted:
            raise_if_stopped(stops, outputs)
        if any(stop.status == "paused" for stop in stops):
            raise Stopped((), outputs)
        shown = ItemOutputs(address(scope.path), dict(zip(batch.keys, outputs, strict=True)))
        return Output(outputs, ((scope.plan.name, shown),))

    def _items(self, scope: Scope, outputs: list[Any]) -> Sequence[Any]:
        if isinstance(self.over, str):
            items = scope.environment.inputs[self.over]
        elif self.over:
            items = self.over(*outputs)
        elif len(outputs) == 1:
            items = outputs[0]
        else:
            raise NodeError(f"a map takes one list, and {len(outputs)} nodes before it ran. Join them with over=.")
        if not isinstance(items, list | tuple):
            raise NodeError(
                f"a map needs a list or a tuple, and got {type(items).__name__}. "
                "Give the agent before it output=list[...], or pick the list with over=."
            )
        return items

    def _may_fail(self, count: int) -> int | None:
        if not self.tolerate:
            return None
        return int(round(self.tolerate * count, 6)) if isinstance(self.tolerate, float) else self.tolerate

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        super().validate_inputs(inputs, incoming, deps)
        is_count = type(self.tolerate) is int and self.tolerate >= 0
        is_share = isinstance(self.tolerate, float) and 0 <= self.tolerate <= 1
        if not (is_count or is_share):
            raise GraphError(
                f"{self.name!r} has tolerate={self.tolerate!r}. Give a count such as 15, or a share from 0.0 to 1.0."
            )
        if isinstance(self.over, str):
            if self.over not in inputs:
                raise GraphError(f"{self.name!r} maps over the input {self.over!r}. Pass it to run(), as a list.")
        elif self.over is not None and not callable(self.over):
            raise GraphError(f"{self.name!r} has over={self.over!r}. Give a function, or the name of a run input.")
        elif not incoming:
            raise GraphError(f"{self.name!r} has no items. Wire a node before it, or name a run input with over=.")

    def inputs_inside(self, inputs: Mapping[str, Any], incoming: int) -> tuple[Mapping[str, Any], int]:
        return {**inputs, "item": LATER}, 1

    def definition(self) -> dict[str, Any]:
        return {"over": self.over, "tolerate": self.tolerate or None}

    def picture_note(self) -> str:
        note = f"for each of {self.over}" if isinstance(self.over, str) else "for each item"
        if not self.tolerate:
            return note
        allowed = f"{self.tolerate * 100:g}%" if isinstance(self.tolerate, float) else self.tolerate
        return f"{note}, {allowed} may fail"


@dataclass(frozen=True)
class Batch:
    """A map's items, or some of them, which are numbered from `first`."""

    items: Sequence[Any]
    keys: Sequence[str]
    first: int = 0
    may_fail: int | None = None  # with None, every item is tried

    def is_hopeless(self, stops: Sequence[Stopped]) -> bool:
        failed = [stop for stop in stops if stop.failures]
        return self.is_too_many(len(failed)) or any(map(_would_fail_all, failed))

    def is_too_many(self, failed: int) -> bool:
        return self.may_fail is not None and failed > self.may_fail


def numbered(contents: Iterable[str]) -> list[str]:
    """Each item's key: its content, and how many equal ones came before it."""
    seen: Counter[str] = Counter()
    keys = []
    for content in contents:
        seen[content] += 1
        keys.append(f"{content[:20]}-{seen[content]}")
    return keys


def _would_fail_all(stop: Stopped) -> bool:
    return any(isinstance(error, ModelUnavailable | ConfigError) for _, error in stop.failures)


async def run_items(scope: Scope, batch: Batch) -> list[Any]:
    """Each item's output, or the `Stopped` in its place. An item starts when a slot is free for it."""
    not_started = Stopped()
    ends: list[Any] = [not_started] * len(batch.items)
    failed = 0
    hopeless = False

    async def work(index: int, started: asyncio.Future[None]) -> None:
        nonlocal failed, hopeless
        started.set_result(None)
        ends[index] = end = await run_item(scope, batch, index)
        if isinstance(end, Stopped) and end.failures:
            failed += 1
            hopeless = hopeless or batch.is_too_many(failed) or _would_fail_all(end)

    # It ranks below every node of the items that have started, so that those finish first.
    room = Slot(scope.slot.slots, scope.slot.priority - scope.plan.length)
    async with asyncio.TaskGroup() as running:
        for index in range(len(ends)):
            async with room:
                if hopeless or scope.world.halted:
                    break
                started = asyncio.get_running_loop().create_future()
                running.create_task(work(index, started))
                await started
    if scope.world.halted:
        not_started.failures = [((), scope.world.halted)]
    return ends


async def run_item(scope: Scope, batch: Batch, index: int) -> Any:
    """The item's output, or the `Stopped` in its place."""
    outer, item, key = scope.environment, batch.items[index], batch.keys[index]
    earlier = outer.earlier
    if earlier and scope.world.key_format > 1:  # a run that began in format 1 goes on with the prompts it paid for
        earlier = _own_history(earlier, address(scope.path), key)
    row = Row(item, key.partition("-")[0])
    environment = replace(outer, inputs={**outer.inputs, "item": item}, earlier=earlier, mapped=True, row=row)
    inner = scope.numbered(batch.first + index, environment, key)
    try:
        outputs = await run_members(inner, [Output(item)])
    except Stopped as stop:
        inside = Stopped([(path[len(inner.path) :], error) for path, error in stop.failures])
        inner.emit(ItemFinished, item, stop.status, str(inside))
        return stop.with_traceback(None)
    inner.emit(ItemFinished, item, "done")
    return outputs.final


def _own_history(earlier: tuple[Section, ...], this_map: tuple[str, ...], key: str) -> tuple[Section, ...]:
    """The earlier rounds of a loop, without what this map gave for its other items."""
    own: list[Section] = []
    for label, value in earlier:
        if not (isinstance(value, ItemOutputs) and value.map == this_map):
            own.append((label, value))
        elif key in value.by_item:
            own.append((label, value.by_item[key]))
    return tuple(own)
