"""What callers, workflows and activities send each other, and the limits that Temporal sets on it."""

from __future__ import annotations

import builtins
import json
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Annotated, Any, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter

from microcrew import errors
from microcrew._core.calls import AskModel, NeedsApproval, Row, RunFunction, RunTool
from microcrew._core.context import KEY_FORMAT, NodeTotals, RunStart
from microcrew._core.prompts import ItemOutputs
from microcrew._core.scheduler import GroupState, MapItems, Stopped
from microcrew._messages import (
    Budget,
    Charge,
    Message,
    NodePath,
    Outline,
    Question,
    Reply,
    Task,
    ToolCall,
    ToolSpec,
    Usage,
)
from microcrew._stores.migrations import from_tagged_lists
from microcrew._values import TYPE_KEY, Codec, adapter, fields_of, jsonable
from microcrew.errors import NodeError
from microcrew.events import KINDS

FORMAT = 3
WORKFLOW = "microcrew"
MAX_PAYLOAD = 2_000_000  # bytes; the server's limit is 2 MiB, with the envelope
INLINE = 4_000  # bytes; anything longer stays out of its sender's history, and is read from it by queries
PAGE = 250_000  # characters of one query's answer. Escaping may double them, and the SDK warns above 512 KB


@dataclass(frozen=True)
class TextRef:
    """A text, or where to read it: on a workflow's shelf under a number, or in its mail under a name."""

    text: str = ""
    workflow_id: str = ""
    execution: str = ""
    number: int = 0
    mailed: str = ""
    pages: int = 0

    def page_names(self) -> list[str]:
        return [f"{self.mailed}/{number}" for number in range(self.pages)]

    async def open(self, read: Callable[[TextRef, int], Awaitable[str]]) -> str:
        pages = [await read(self, 0)] if self.number else [self.text]
        while self.number and len(pages[-1]) == PAGE:
            pages.append(await read(self, len(pages) * PAGE))
        return "".join(pages)


@dataclass(frozen=True)
class Start:
    """A workflow's input. `earlier` is the execution of the same run whose calls are replayed."""

    fingerprint: str
    run_id: str
    job: TextRef
    earlier: str = ""
    parts: dict[str, str] = field(default_factory=dict)  # of the definition, to say where a worker's differs
    format: int = FORMAT
    rows: dict[str, Any] | None = None  # If the crew runs once for each row, the arguments of `plan_rows`.


@dataclass(frozen=True)
class Assignment:
    """What a workflow is to do: a whole run, or with a `path`, a batch of that map's items."""

    environment: GroupState
    session: str | None
    max_concurrency: int
    budget: Budget
    answers: dict[str, Any]
    rerun: Sequence[str] = ()  # Only in formats 1 and 2, which had no `reruns`.
    path: NodePath = ()
    key_path: NodePath = ()
    batch: MapItems | None = None
    spent: tuple[Any, ...] = (0, 0, 0.0)  # the requests, tokens and dollars that count against the budget so far
    key_format: int = KEY_FORMAT
    salt: str = ""
    reruns: dict[str, str] = field(default_factory=dict)
    rerunning: tuple[str, ...] = ()

    def run_inputs(self) -> RunStart:
        inputs, turns = dict(self.environment.inputs), self.environment.turns
        return RunStart(inputs, self.session, turns, self.key_format, self.salt, (), self.reruns, self.rerunning)


@dataclass(frozen=True)
class Outcome:
    """An activity's result. Later executions find `text` in the history by its `key`."""

    key: str
    text: str | None = None
    error: str = ""
    events: str = ""
    mailed: TextRef | None = None  # in place of a `text` that is too long
    spent: str = ""  # What the runs that a tool or a step has started cost, if it started any.


def size(text: str) -> int:
    """The bytes that a text takes in a payload."""
    return len(json.dumps(text))


def within_limit(text: str, what: str) -> str:
    if size(text) > MAX_PAYLOAD:
        raise NodeError(
            f"{what} takes {size(text):,} bytes as JSON, and Temporal carries at most {MAX_PAYLOAD:,} at a time. "
            "Keep the data where the workers can read it, and pass its path or id."
        )
    return text


# Values on their way between a caller, workflows and activities: the exact form, with our own records and errors.

# Our own records travel under these names. They are in histories, so they stay when a class moves.
CLASSES: dict[str, Any] = {
    **KINDS,
    "ask_model": AskModel,
    "assignment": Assignment,
    "batch": MapItems,
    "budget": Budget,
    "charge": Charge,
    "environment": GroupState,
    "item_outputs": ItemOutputs,
    "message": Message,
    "needs_approval": NeedsApproval,
    "question": Question,
    "reply": Reply,
    "row": Row,
    "run_function": RunFunction,
    "run_tool": RunTool,
    "sketch": Outline,
    "tally": NodeTotals,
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
