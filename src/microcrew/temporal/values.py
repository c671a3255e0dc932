"""Values on their way between a caller, workflows and activities: the exact form, with our own records and errors."""

from __future__ import annotations

import builtins
import json
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter

from microcrew.engine.calls import AskModel, NeedsApproval, Row, RunFunction, RunTool
from microcrew.engine.prompts import ItemOutputs
from microcrew.engine.scope import Environment, Stopped
from microcrew.nodes.map import Batch
from microcrew.records import errors
from microcrew.records.calls import Budget, Question
from microcrew.records.events import KINDS
from microcrew.records.messages import Message, Reply, Task, ToolCall, ToolSpec
from microcrew.records.prices import Charge
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.records.values import TYPE_KEY, Codec, adapter, fields_of, jsonable
from microcrew.runtime.runtime import Tally
from microcrew.stores.migrations import from_tagged_lists
from microcrew.temporal.payloads import Assignment

# Our own records travel under these names. They are in histories, so they stay when a class moves.
CLASSES: dict[str, Any] = {
    **KINDS,
    "ask_model": AskModel,
    "assignment": Assignment,
    "batch": Batch,
    "budget": Budget,
    "charge": Charge,
    "environment": Environment,
    "item_outputs": ItemOutputs,
    "message": Message,
    "needs_approval": NeedsApproval,
    "question": Question,
    "reply": Reply,
    "row": Row,
    "run_function": RunFunction,
    "run_tool": RunTool,
    "sketch": Sketch,
    "tally": Tally,
    "task": Task,
    "tool_call": ToolCall,
    "tool_spec": ToolSpec,
    "usage": Usage,
}
_TAGS = {kind: tag for tag, kind in CLASSES.items()}


class Values(Codec):
    """The codec of one crew. `annotations` are the types that its nodes declare, which win over namesakes."""

    def __init__(self, annotations: Iterable[Any], strict: bool = True) -> None:
        annotations = list(annotations)
        self._declared = dict(pair for annotation in annotations for pair in _classes_in(annotation))
        self._found: dict[str, type] = {}
        self._strict = strict
        # For events, in which what has no JSON form stands as it prints.
        self.lenient: Values = Values(annotations, strict=False) if strict else self

    def dumps(self, value: Any) -> str:
        return super().dumps({"value": value})

    def loads(self, text: str) -> Any:
        if not text.startswith("{"):
            text = json.dumps({"value": from_tagged_lists(json.loads(text))})
        return super().loads(text)["value"]

    def walk(self, value: Any) -> Any:
        if tag := _TAGS.get(type(value)):
            fields = value._asdict() if isinstance(value, Charge) else fields_of(value)
            return {TYPE_KEY: tag, "parts": self.walk(fields)}
        if isinstance(value, Stopped):
            return {TYPE_KEY: "stopped", "parts": self.walk([value.failures, value.partial])}
        if isinstance(value, Exception):
            return {TYPE_KEY: "error", "parts": [str(value), *(base.__name__ for base in type(value).__mro__)]}
        return super().walk(value)

    def secret(self, value: Any) -> Any:
        if self._strict:
            raise errors.NodeError(
                f"a {type(value).__name__} can't travel to another machine. Give secrets to the workers' crew as deps=."
            )
        return str(value)

    def opaque(self, value: Any) -> Any:
        with suppress(PydanticUserError, ValueError):
            text = self._adapter(type(value)).dump_json(value, round_trip=True).decode()
            return {TYPE_KEY: "json", "parts": [self.name_of(type(value)), text]}
        if self._strict:
            raise errors.NodeError(
                f"a {type(value).__name__} can't travel as JSON to another machine. Pass plain data, a pydantic model "
                "or a dataclass. A connection or a client goes in the deps= of the workers' crew."
            )
        return self.walk(jsonable(value))

    def rebuild(self, name: str, parts: Any) -> Any:
        if name in CLASSES:
            return CLASSES[name](**parts)
        if name == "stopped":
            return Stopped(*parts)
        if name == "error":
            return _error(parts[0], parts[1:])
        if name == "json":
            return self._adapter(self.find_class(parts[0])).validate_json(parts[1], by_name=True)
        return super().rebuild(name, parts)

    def find_class(self, name: str, likely: Iterable[type] = ()) -> type:
        if name not in self._found:
            self._found[name] = super().find_class(name, self._declared)
        return self._found[name]

    def _adapter(self, kind: type) -> TypeAdapter[Any]:
        try:
            return adapter(kind)
        except PydanticUserError:  # A step's annotation may say how, with a serialiser of its own.
            return adapter(self._declared.get(kind, kind))


def _classes_in(annotation: Any) -> Iterator[tuple[type, Any]]:
    kind = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if isinstance(kind, type):
        yield kind, annotation
    for part in get_args(annotation):
        if part is not kind:
            yield from _classes_in(part)


def _error(message: str, names: list[str]) -> Exception:
    """An error that prints as the original did, and descends from the nearest of ours or Python's that it did."""
    known = [getattr(errors, name, None) or getattr(builtins, name, None) for name in names if "Group" not in name]
    base = next(kind for kind in known if isinstance(kind, type) and issubclass(kind, Exception))
    error = base.__new__(base)
    error.args = (message,)
    if base.__name__ != names[0] or str(error) != message:
        kind: Any = type(names[0], (base,), {"__str__": lambda _: message})
        error = kind.__new__(kind, message)
    return error
