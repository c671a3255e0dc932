"""All that reads what an earlier release stored: its tables, its openings, its keys and its values on Temporal.

Format 1 is that of 0.1, and format 2 that of 0.2. Nothing here may change, or their runs would be paid for again.
"""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import json
import re
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import CodeType
from typing import Any

from microcrew._attachments import JSON_KEY, Attachment
from microcrew._core.calls import AskPerson, Call, RunFunction, RunTool
from microcrew._core.code import Code, bytecode, is_ours, literal, syntax_of
from microcrew._core.context import RunStart
from microcrew._core.journal import NodeKeys
from microcrew._messages import Usage
from microcrew._stores.database import Packer, Transaction
from microcrew._stores.runs import dump_usage
from microcrew._values import DICT_KEY, SCALARS, TYPE_KEY, Codec, adapter, canonical, digest, jsonable
from microcrew.errors import ConfigError, StoreError

# From format 2 to format 3, in either database.
FROM_FORMAT_2 = (
    "ALTER TABLE turns ADD COLUMN detail TEXT",
    "CREATE INDEX turns_by_session ON turns (crew, session, id)",
    "DROP INDEX runs_by_session",
    "CREATE INDEX runs_by_session ON runs (session, updated)",
)

# The tables of an SQLite store in format 1. They are converted in one transaction.

_OLD_TABLES = ("runs", "calls", "events", "turns")


def set_aside(sql: Transaction, path: Path) -> None:
    for run_id, driver in sql.execute("SELECT id, driver FROM runs WHERE driver IS NOT NULL"):
        lock = Path(f"{path}-lock-{driver if driver.isalnum() else ''}")
        if _is_held(lock):
            raise StoreError(
                f"An earlier microcrew is running {run_id!r} in the store {path}, so the store can't be brought to "
                "the new format yet. Wait for that run, or stop it."
            )
        lock.unlink(missing_ok=True)
    for index in ("runs_by_session", "turns_by_run"):
        sql.execute(f"DROP INDEX {index}")
    for table in _OLD_TABLES:
        sql.execute(f"ALTER TABLE {table} RENAME TO old_{table}")


def copy_over(sql: Transaction) -> None:
    for *listed, opening in sql.execute("SELECT id, crew, status, session, updated, opening FROM old_runs"):
        _copy_run(sql, listed, opening)
    sql.execute("INSERT INTO turns SELECT *, NULL FROM old_turns")
    for table in _OLD_TABLES:
        sql.execute(f"DROP TABLE old_{table}")


def _copy_run(sql: Transaction, listed: list[Any], opening: str) -> None:
    run_id = listed[0]
    packer = Packer(run_id)
    for key, outcome in sql.execute("SELECT key, outcome FROM old_calls WHERE run = ?", run_id):
        sql.execute("INSERT INTO calls VALUES (?, ?, ?)", run_id, key, packer.pack(outcome))
    usage, ending = Usage(), None
    ids = sql.execute("SELECT id FROM old_events WHERE run = ? ORDER BY id", run_id)
    for position, (event_id,) in enumerate(ids):
        ((text,),) = sql.execute("SELECT event FROM old_events WHERE id = ?", event_id)  # singly: they can be large
        event, packed = json.loads(text), packer.pack(text)
        sql.execute("INSERT INTO events VALUES (?, ?, ?)", run_id, position, packed)
        if event["kind"] == "model_finished":
            usage += adapter(Usage).validate_python(event["reply"]["usage"])
        elif event["kind"] == "run_finished":
            ending = packed
    sql.execute(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, 1, ?, NULL, ?, ?)",
        *(*listed, dump_usage(usage), len(ids), packer.pack(opening), ending),
    )
    packer.save(sql)


def _is_held(lock: Path) -> bool:
    """In format 1, a run's driver keeps an empty database of its own locked."""
    try:
        with closing(sqlite3.connect(f"{lock.as_uri()}?mode=ro", timeout=0, uri=True)) as db:
            db.execute("SELECT * FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorname == "SQLITE_BUSY"
    return False


# How a run began.

_STARS = "**********"  # Format 2 stored a `SecretStr` as this.


def read_opening(stored: dict[str, Any], is_needed: bool) -> RunStart:
    """Inputs whose class is gone are an error only if they are needed, that is, if no others take their place."""
    opening = adapter(RunStart).validate_python({"key_format": 1, **stored, "inputs": {}})
    inputs = stored["inputs"]
    if "salt" not in stored:
        inputs = {name: {TYPE_KEY: "secret"} if value == _STARS else value for name, value in inputs.items()}
    try:
        return replace(opening, inputs=Codec().loads(json.dumps(inputs)))
    except (ConfigError, ValueError, TypeError):
        if is_needed:
            raise
        return opening


# The keys of calls.

# These releases stored an input as plain JSON, so a step's key may be that of a type which the input has since lost.
_LOST_TYPES = {
    "Decimal": r"-?\d+(\.\d+)?",
    "date": r"\d{4}-\d\d-\d\d",
    "datetime": r"\d{4}-\d\d-\d\dT.+",
    "UUID": r"[0-9a-f-]{36}",
    "PosixPath": r".{1,1000}",
}
_MOST_GUESSES = 256
_VALUE_MODULES = ("datetime", "decimal", "enum", "fractions", "pathlib", "uuid")


class OlderRun:
    """A run that began in an earlier format. Its calls are found by their old keys, and then move to new ones."""

    def __init__(self, key_format: int, stored_inputs: Mapping[str, Any]) -> None:
        self._key_format = key_format
        tables = {name: rows for name, rows in stored_inputs.items() if isinstance(rows, list)}
        self._columns = {
            name: sorted({column for row in rows if isinstance(row, dict) for column in row})
            for name, rows in tables.items()
        }
        self._code: dict[tuple[int, type[Code]], tuple[Any, str]] = {}

    def names(self, call: Call[Any], keys: NodeKeys, count: int) -> tuple[str, ...]:
        """The first one that is a question's id comes last."""
        found = [_Format2(self, keys, keys.key_path, kwargs).digest(call) for kwargs in reversed(list(_guesses(call)))]
        if self._key_format == 1:  # It knew a map's item by its number.
            found.append(_Format1(self, keys, keys.path, {}).digest(call))
        return tuple(f"{base}-{count}" for base in found)

    def columns(self, over: object) -> list[str] | None:
        return self._columns.get(over) if isinstance(over, str) else None

    def row(self, item: Any, columns: list[str] | None) -> str:
        if columns is not None:
            item = {name: cell for name, cell in item.items() if str(name) in columns}
        return content_in_format_2(item)

    def code(self, fn: Any, reading: type[Code]) -> str:
        if (id(fn), reading) not in self._code:
            self._code[id(fn), reading] = (fn, canonical(reading(fn).digest))
        return self._code[id(fn), reading][1]


def _guesses(call: Call[Any]) -> Iterator[dict[str, Any]]:
    """What a step's keyword arguments may have been when it ran. The first guess is what they are now."""
    options = {}
    for name, value in call.kwargs.items() if isinstance(call, RunFunction) else ():
        options[name] = [_typed(value)]
        if isinstance(value, list):
            options[name].append(_typed(tuple(value)))
        if isinstance(value, str):
            options[name] += [[kind, value] for kind, looks in _LOST_TYPES.items() if re.fullmatch(looks, value)]
    for guess in itertools.islice(itertools.product(*options.values()), _MOST_GUESSES):
        yield dict(zip(options, guess, strict=True))


class _Format2(NodeKeys):
    def __init__(self, run: OlderRun, keys: NodeKeys, key_path: tuple[str | int, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(keys.journal, keys.path, key_path)
        self._run, self._kwargs = run, kwargs

    def inputs(self, call: RunTool | AskPerson) -> list[str]:
        if isinstance(call, AskPerson) or not call.inputs:
            return []
        return [content_in_format_2(call.inputs)]

    def code(self, call: RunFunction) -> str:
        return self._run.code(call.function.code, _Source)

    def arguments(self, call: RunFunction) -> str:
        return canonical([digest(_typed(call.args)), {name: digest(typed) for name, typed in self._kwargs.items()}])


class _Format1(_Format2):
    def code(self, call: RunFunction) -> str:
        return self._run.code(call.function.code, _Bytecode)

    def arguments(self, call: RunFunction) -> str:
        return canonical(digest(_typed([call.args, sorted(call.kwargs.items())])))


class _Source(Code):
    """Format 2 read no globals, and of other constants only the simplest."""

    def constant(self, name: str, value: Any, reader: Any) -> Any:
        return literal(value)

    def defaults(self, values: list[Any]) -> Any:
        return _typed(values)

    def body(self, fn: Any) -> Any:
        return "microcrew" if is_ours(fn) else syntax_of(fn) or bytecode(fn.__code__)


class _Bytecode(_Source):
    """Format 1 read a function's bytecode, which every version of Python changes."""

    def body(self, fn: Any) -> Any:
        return bytecode(fn.__code__)

    def helpers(self, fn: Any, closed: list[Any]) -> list[Any]:
        named = [fn.__globals__.get(name) for name in self.names(fn.__code__)]
        own = [value for value in named if inspect.isfunction(value) and value.__module__ == fn.__module__]
        return own + [value for value in closed if inspect.isfunction(value)]

    def siblings(self, method: Any) -> list[Any]:
        return []

    def names(self, code: CodeType) -> list[str]:
        inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        return [*code.co_names, *(name for one in inner for name in self.names(one))]


def _typed(value: Any) -> Any:
    """A step's argument, as both formats hashed it."""
    kind = type(value)
    if kind in SCALARS or kind is bytes:
        return value
    if isinstance(value, list | tuple):
        return [kind.__name__, *map(_typed, value)]
    if isinstance(value, dict):
        return [kind.__name__, *([_typed(key), _typed(item)] for key, item in value.items())]
    if isinstance(value, set | frozenset):
        return [kind.__name__, *sorted(map(_typed, value), key=repr)]
    if isinstance(value, Attachment):
        return [kind.__name__, value.digest]
    if hasattr(kind, "model_fields"):
        return [kind.__name__, _typed(dict(value))]
    if dataclasses.is_dataclass(kind):
        return [kind.__name__, *(_typed(getattr(value, field.name)) for field in dataclasses.fields(kind))]
    if any(base.__module__.partition(".")[0] in _VALUE_MODULES for base in kind.__mro__):
        return [kind.__name__, jsonable(value)]
    return [kind.__name__]


def content_in_format_2(value: Any) -> str:
    """By this it knew a map's item, a tool's `Input`s, and the case that an evaluation's stored score is for."""
    from pydantic_core import to_jsonable_python

    def stand_in(part: Any) -> str:
        return part.digest if isinstance(part, Attachment) else type(part).__name__

    def plain(part: Any) -> Any:
        if isinstance(part, list | tuple):
            return [plain(item) for item in part]
        if isinstance(part, set | frozenset):
            return sorted(map(plain, part), key=canonical)
        if isinstance(part, dict):
            return {str(plain(key)): plain(item) for key, item in part.items()}
        if isinstance(part, Iterator):
            return stand_in(part)
        return to_jsonable_python(part, bytes_mode="hex", fallback=stand_in, context={Attachment: stand_in})

    try:
        return digest(plain(value))
    except (RecursionError, TypeError, ValueError):
        return digest(stand_in(value))


# Values in a history on Temporal.

# Format 1 gave the module and the name of one of our classes. The tag of any other is its name in snake case.
_TAGS_IN_FORMAT_1 = {
    "Job": "assignment",
    "ModelCall": "ask_model",
    "Setting": "environment",
    "StepCall": "run_function",
    "ToolUse": "run_tool",
    "_Tally": "tally",
}


def from_tagged_lists(data: Any) -> Any:
    """Both formats wrote a value as a list that begins with its kind. This gives the form that `Codec` reads."""

    def marked(name: str, parts: Any) -> dict[str, Any]:
        return {TYPE_KEY: name, "parts": parts}

    def fields_in(fields: dict[str, Any]) -> dict[str, Any]:
        return {name: from_tagged_lists(item) for name, item in fields.items()}

    match data:
        case ["dict", *pairs]:
            return marked("builtins:dict", [[from_tagged_lists(key), from_tagged_lists(item)] for key, item in pairs])
        case ["record", tag, fields]:
            return marked(tag, fields_in(fields))
        case ["fields", module, name, fields] if module.startswith("microcrew."):
            tag = _TAGS_IN_FORMAT_1.get(name) or re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()
            return marked(tag, _with_todays_fields(tag, fields_in(fields)))
        case ["fields", module, name, fields]:
            return marked(f"{module}:{name}", fields_in(fields))
        case ["json", module, name, text]:
            return marked("json", [f"{module}:{name}", text])
        case ["attachment", data_url, name]:
            return {JSON_KEY: data_url, "name": name}
        case ["special dict", name, items]:
            return {DICT_KEY: name, "items": from_tagged_lists(items)}
        case ["error", *parts]:
            return marked("error", parts)
        case ["stopped", *parts]:
            return marked("stopped", list(map(from_tagged_lists, parts)))
        case ["list", *items]:
            return list(map(from_tagged_lists, items))
        case [collection, *items]:
            return marked(f"builtins:{collection}", list(map(from_tagged_lists, items)))
    return data


def _with_todays_fields(tag: str, fields: dict[str, Any]) -> dict[str, Any]:
    if "slip" in fields:
        fields["problem"] = fields.pop("slip")
    if tag == "ask_model":
        fields["llm"] = None
    if tag == "assignment":
        items, first = fields.pop("items"), fields.pop("first")
        count = len(items["parts"] if isinstance(items, dict) else items)
        batch = {"items": items, "keys": [str(first + index) for index in range(count)], "first": first}
        fields |= {"environment": fields.pop("setting"), "key_path": fields["path"], "key_format": 1}
        fields["batch"] = {TYPE_KEY: "batch", "parts": batch}
    return fields
