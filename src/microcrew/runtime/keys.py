"""What makes two calls the same call."""

from __future__ import annotations

import dataclasses
import dis
import functools
import hashlib
import inspect
import json
import os
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

from microcrew.records.calls import Ask, ToolUse
from microcrew.records.codec import jsonable
from microcrew.records.messages import ModelRequest

_VALUE_MODULES = ("datetime", "decimal", "enum", "fractions", "pathlib", "uuid")
_SCALARS = (str, int, float, bool, bytes, type(None))
_encode = json.JSONEncoder(separators=(",", ":"), sort_keys=True, default=repr).encode


def digest(value: Any) -> str:
    return hashlib.blake2b(_encode(value).encode(), digest_size=16).hexdigest()


def request_of(call: ModelRequest | ToolUse | Ask, model: str) -> Any:
    """The part of a call that decides its outcome. Stored runs depend on this staying as it is.

    A tool's code and description are left out, so that editing a comment never sends an email twice.
    """
    if isinstance(call, ModelRequest):
        messages = [[m.role, m.content, [[c.name, c.arguments] for c in m.tool_calls]] for m in call.messages]
        return ["model", model, messages, [[t.name, t.description, t.parameters] for t in call.tools], call.schema]
    return ["tool", call.name, call.arguments] if isinstance(call, ToolUse) else ["ask", call.text]


def content_of(value: Any, stand_in: Callable[[Any], str]) -> Any:
    """A value as JSON that keeps its types apart. An object with no JSON form is replaced by `stand_in(object)`."""

    def walk(part: Any) -> Any:
        kind = type(part)
        if kind in _SCALARS:
            return part
        if isinstance(part, list | tuple):
            return [kind.__name__, *map(walk, part)]
        if isinstance(part, dict):
            return [kind.__name__, *([walk(key), walk(item)] for key, item in part.items())]
        if isinstance(part, set | frozenset):
            return [kind.__name__, *sorted(map(walk, part), key=repr)]
        if hasattr(kind, "model_fields"):
            return [kind.__name__, walk(dict(part))]
        if dataclasses.is_dataclass(kind):
            return [kind.__name__, *(walk(getattr(part, field.name)) for field in dataclasses.fields(kind))]
        if any(base.__module__.partition(".")[0] in _VALUE_MODULES for base in kind.__mro__):
            return [kind.__name__, jsonable(part)]
        return [stand_in(part)]

    try:
        return walk(value)
    except RecursionError:  # it holds itself
        return [stand_in(value)]


def unique() -> str:
    return os.urandom(8).hex()


def code_of(fn: Callable[..., Any]) -> Any:
    """What a step's function does. Comments and line numbers don't count.

    That is its code and defaults, the constants that it closes over or reads from `self`, and the same of the
    functions of its own module that it names.
    """
    found: dict[Any, Any] = {}
    todo: list[Any] = [fn]
    while todo:
        fn = todo.pop()
        if isinstance(fn, functools.partial):
            found[fn] = _settings([fn.args, fn.keywords])
            todo.append(fn.func)
        elif inspect.ismethod(fn):
            state = getattr(fn.__self__, "__dict__", {})
            found[fn] = [_constant(state[name]) for name in _only_read(fn.__func__) if name in state]
            todo.append(fn.__func__)
        elif not inspect.isfunction(fn):
            found[id(fn)] = getattr(fn, "__qualname__", type(fn).__qualname__)
            inner = (getattr(fn, "__wrapped__", None), fn.__call__)
            todo += [one for one in inner if inspect.isfunction(one) or inspect.ismethod(one)]
        elif fn not in found:
            closed, names = _closed_over(fn), _names(fn.__code__)
            found[fn] = [_code(fn.__code__), _settings([fn.__defaults__, fn.__kwdefaults__]), *map(_constant, closed)]
            named = [value for name in names if inspect.isfunction(value := fn.__globals__.get(name))]
            todo += [value for value in named if value.__module__ == fn.__module__]
            todo += filter(inspect.isfunction, closed)
    return list(found.values())


def _settings(value: Any) -> Any:
    return content_of(value, lambda part: type(part).__name__)


def _only_read(fn: Any) -> list[str]:
    """The attributes and enclosed names that a function uses. Those that it assigns are its state, and don't count."""
    assigned = [op.argval for op in dis.get_instructions(fn) if op.opname in ("STORE_DEREF", "STORE_ATTR")]
    return [name for name in (*fn.__code__.co_freevars, *_names(fn.__code__)) if name not in assigned]


def _closed_over(fn: Any) -> list[Any]:
    values, read = [], _only_read(fn) if fn.__closure__ else []
    for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
        with suppress(ValueError):  # not yet bound
            values += [cell.cell_contents] if name in read else []
    return values


def _names(code: CodeType) -> list[str]:
    inner = (name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names(constant))
    return [*code.co_names, *inner]


def _code(code: CodeType) -> Any:
    return [code.co_code.hex(), code.co_names, [_constant(constant) for constant in code.co_consts]]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _code(value)
    if isinstance(value, tuple | frozenset):
        parts = [_constant(part) for part in value]
        return parts if isinstance(value, tuple) else sorted(parts, key=repr)
    return value if isinstance(value, (*_SCALARS, complex)) else type(value).__name__
