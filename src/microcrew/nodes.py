"""The kinds of node besides `Agent` and `Crew`: a step, a loop, a map and a person."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, overload

from microcrew._core import prompts
from microcrew._core.calls import AskPerson, Function, RunFunction
from microcrew._core.graph import LATER, Group, Node, NodeWithOutput, label_of, refuse_async
from microcrew._core.prompts import ItemOutputs
from microcrew._core.scheduler import (
    MapItems,
    Output,
    Scope,
    Section,
    Stopped,
    Upstream,
    numbered,
    raise_if_stopped,
    run_members,
)
from microcrew._messages import address
from microcrew._values import as_text, filled_cells, fingerprint, rows_of
from microcrew.errors import GraphError, NodeError
from microcrew.events import MapStarted, RoundFinished


class Step(Node):
    """Takes its dependencies' outputs by position, run inputs as keyword-only arguments, and deps by name.

    In a loop it may also take `previous`, the last round's final output. A step with no positional parameter
    just waits for its dependencies.
    """

    kind = "step"

    def __init__(self, fn: Callable[..., Any], name: str | None = None) -> None:
        if not callable(fn):
            raise GraphError(f"@step takes a function, not {fn!r}. To name the step, write @step(name=...).")
        self.fn: Callable[..., Any] = fn.fn if isinstance(fn, Step) else fn
        functools.update_wrapper(self, self.fn, updated=())
        self._signature = inspect.signature(self.fn)
        kinds = {name: parameter.kind for name, parameter in self._signature.parameters.items()}
        self._positional = [name for name, kind in kinds.items() if kind < inspect.Parameter.KEYWORD_ONLY]
        self._keywords = [name for name, kind in kinds.items() if kind is inspect.Parameter.KEYWORD_ONLY]
        self._takes_all = inspect.Parameter.VAR_KEYWORD in kinds.values()
        self._returns = self._signature.return_annotation
        if self._returns is inspect.Signature.empty:
            self._returns = Any
        if isinstance(self._returns, str):  # resolved now, while a class local to the caller can still be found
            from microcrew._schemas import annotation

            with suppress(NameError):
                self._returns = annotation(self.fn, self._returns)
        super().__init__(name or getattr(self.fn, "__name__", "step"))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fn(*args, **kwargs)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        group, deps = scope.group, scope.plan.deps
        outputs = [output.value if output else None for output in upstream]
        args, kwargs = self._arguments(outputs, group.inputs, group.previous, deps)
        return await scope.perform(RunFunction(scope.path, args, kwargs, self.function(), deps, group.row))

    def _arguments(
        self, outputs: list[Any], inputs: Mapping[str, Any], previous: Any, deps: Mapping[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """What it is called with, apart from its deps."""
        takes_outputs = any(name not in deps for name in self._positional)
        wanted = [name for name in inputs if name not in deps and (self._takes_all or name in self._keywords)]
        kwargs = {name: inputs[name] for name in wanted}
        if "previous" in self._keywords:
            kwargs.setdefault("previous", previous)
        return tuple(outputs) if takes_outputs else (), kwargs

    def parameters(self) -> list[str]:
        return self._positional + self._keywords

    def validate_inputs(self, inputs: Mapping[str, Any], incoming: int, deps: Mapping[str, Any]) -> None:
        args, kwargs = self.function().with_deps(*self._arguments([None] * incoming, inputs, None, deps), deps)
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise GraphError(
                f"The step {self.name!r} can't be called: {error}. It gets {incoming} upstream output(s) by position, "
                f"and the run's inputs ({', '.join(inputs) or 'none'}) as keyword-only parameters, after a `*`. "
                "A connection or a token goes in deps=."
            ) from None

    def function(self) -> Function:
        return Function(self.name, self.fn, self._returns, signature=self._signature)

    def definition(self) -> dict[str, Any]:
        return {"fn": self.fn}

    def tool_description(self) -> str:
        return inspect.getdoc(self.fn) or super().tool_description()


@overload
def step(fn: Callable[..., Any], /, *, name: str | None = None) -> Step: ...
@overload
def step(*, name: str | None = None) -> Callable[[Callable[..., Any]], Step]: ...
def step(
    fn: Callable[..., Any] | None = None, /, *, name: str | None = None
) -> Step | Callable[[Callable[..., Any]], Step]:
    """Make a function a node. It stays callable."""
    return functools.partial(Step, name=name) if fn is None else Step(fn, name)


# `Loop`: a group that runs its members again until their output is good.


class Loop(Group):
    """Repeats the nodes made inside until `until(their final output)` is true, or for `max_rounds`."""

    kind = "loop"

    def __init__(self, until: Callable[[Any], Any] | None = None, max_rounds: int = 3, name: str | None = None) -> None:
        self.until, self.max_rounds = refuse_async(until, "until="), max_rounds
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        outer = scope.group
        history: tuple[Section, ...] = ()
        final = None
        for number in range(1, self.max_rounds + 1):
            group = replace(outer, earlier=outer.earlier + history, previous=final)
            outputs = await run_members(scope.numbered(number, group), upstream)
            final = outputs.final
            for output in outputs.each:
                history += tuple((f"{name}, round {number}", value) for name, value in output.sections)
            satisfied = bool(self.until and self.until(final))
            scope.emit(RoundFinished, number, satisfied)
            if satisfied:
                break
        else:
            scope.context.totals[scope.path].cut_short = bool(self.until)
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


# `Map`: a group that runs its members once for each item of a list.


class Map(Group):
    """Runs the nodes made inside once for each item, in parallel. The output is a list in the items' order.

    Args:
        over: By default the items are the upstream list. It may be a function of the upstream outputs that gives the
            list, or the name of a run input. A pandas or polars frame counts as the list of its rows.
        tolerate: How many items may fail: an `int` is a count, and a `float` a share.
        key: The column or columns by which a row is known on a resume. By default it is known by all of its cells.
    """

    kind = "map"

    def __init__(
        self,
        over: Callable[..., Any] | str | None = None,
        name: str | None = None,
        *,
        tolerate: float = 0,
        key: str | Sequence[str] | None = None,
    ) -> None:
        self.over, self.tolerate, self.key = refuse_async(over, "over="), tolerate, key
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Output:
        items = self._items(scope, [output.value for output in upstream if output])
        scope.emit(MapStarted, len(items))
        keys = self._keys(items)
        contents = await scope.context.rows(scope, items, self.over, self._key_columns)
        all_items = MapItems(items, numbered(keys or contents), 0, self._may_fail(len(items)), contents if keys else ())
        ends = await scope.context.run_map(scope, all_items)
        outputs = [None if isinstance(end, Stopped) else end for end in ends]

        stops = [end for end in ends if isinstance(end, Stopped)]
        halted = scope.context.halted
        own = [stop for stop in stops if all(error is not halted for _, error in stop.failures)]
        is_fatal = all_items.may_fail is None or all_items.is_hopeless(own)
        if halted and len(own) < len(stops):  # The run was stopped, as by its budget, which is no item's fault.
            raise_if_stopped([Stopped([((), halted)]), *(own if is_fatal else ())], outputs)
        if is_fatal or halted:
            raise_if_stopped(stops, outputs)
        if any(stop.status == "paused" for stop in stops):
            raise Stopped((), outputs)
        shown = ItemOutputs(address(scope.path), dict(zip(all_items.keys, outputs, strict=True)))
        return Output(outputs, ((scope.plan.name, shown),))

    def _items(self, scope: Scope, outputs: list[Any]) -> Sequence[Any]:
        if isinstance(self.over, str):
            items = scope.group.inputs[self.over]
        elif self.over:
            items = self.over(*outputs)
        elif len(outputs) == 1:
            items = outputs[0]
        else:
            raise NodeError(f"a map takes one list, and {len(outputs)} nodes before it ran. Join them with over=.")
        items = rows_of(items)
        if not isinstance(items, list | tuple):
            advice = "Give the agent before it output=list[...], or pick the list with over=."
            if isinstance(self.over, str):
                advice = f"Pass a list or a frame as {self.over!r}."
            raise NodeError(f"a map needs a list or a tuple, and got {type(items).__name__}. {advice}")
        return items

    @property
    def _key_columns(self) -> list[str]:
        return [self.key] if isinstance(self.key, str) else list(self.key or ())

    def _keys(self, items: Sequence[Any]) -> list[str]:
        """What each row is known by if there is a `key`, or else nothing."""
        columns = self._key_columns
        numbers: dict[str, int] = {}
        for number, item in enumerate(items if columns else (), 1):
            cells = filled_cells(item if isinstance(item, Mapping) else getattr(item, "__dict__", {}), columns)
            if not cells:
                raise GraphError(f"Row {number} has nothing in {', '.join(columns)}. Fill it in, or give another key=.")
            first = numbers.setdefault(fingerprint(cells), number)
            if first != number:
                raise GraphError(f"Rows {first} and {number} have the same key, {as_text(cells)}. Each needs its own.")
        return list(numbers)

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
            if self.key and isinstance(rows := rows_of(inputs[self.over]), list | tuple):
                self._keys(rows)
        elif self.over is not None and not callable(self.over):
            raise GraphError(f"{self.name!r} has over={self.over!r}. Give a function, or the name of a run input.")
        elif not incoming:
            raise GraphError(f"{self.name!r} has no items. Wire a node before it, or name a run input with over=.")

    def inputs_inside(self, inputs: Mapping[str, Any], incoming: int) -> tuple[Mapping[str, Any], int]:
        return {**inputs, "item": LATER}, 1

    def definition(self) -> dict[str, Any]:
        return {"over": self.over, "tolerate": self.tolerate or None, "key": self.key}

    def picture_note(self) -> str:
        note = f"for each of {self.over}" if isinstance(self.over, str) else "for each item"
        if not self.tolerate:
            return note
        allowed = f"{self.tolerate * 100:g}%" if isinstance(self.tolerate, float) else self.tolerate
        return f"{note}, {allowed} may fail"


# `Human`: a person as a node.

MAX_TRIES = 10
_HINTS = {
    "boolean": "Answer yes or no.",
    "integer": "Answer with a whole number.",
    "number": "Answer with a number.",
    "string": "",
}


class Human(NodeWithOutput):
    """Shows a person its upstream outputs and the question. The output is their answer, read as `output`."""

    kind = "human"

    def __init__(self, name: str, question: str, *, output: Any = None) -> None:
        self.question, self.output = question, output
        super().__init__(name)

    async def execute(self, scope: Scope, upstream: Upstream) -> Any:
        mentioned = [prompts.input_of(name) for name in self.placeholders()]
        sections = prompts.unmentioned(scope, mentioned) + prompts.handed_on(upstream)
        shown = [f"{sender}:\n{text}" for sender, text in prompts.as_shown(sections, [])]
        question = prompts.fill_placeholders(self.question, scope.group.inputs, [])
        hint = self._hint()
        for _ in range(MAX_TRIES):
            async with scope.slot.lent():
                text = prompts.paragraphs(*shown, question, hint)
                answer = await scope.perform(AskPerson(scope.path, text, row=scope.group.row))
            if not self._typed:
                return answer
            try:
                return await scope.context.read_as(self._typed, answer)
            except ValueError as error:
                hint = str(error).replace(self._typed.form, self._hint())  # which is worded for a person
        scope.context.journal.retract(scope.path)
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
        prompts.check_placeholders(self.name, self.placeholders(), inputs)

    def placeholders(self) -> list[str]:
        return prompts.placeholders_in(self.question)

    def definition(self) -> dict[str, Any]:
        return {"question": self.question, "schema": self._typed.schema if self._typed else None}

    def tool_description(self) -> str:
        return f"Ask {self.name}, a person: {self.question}"
