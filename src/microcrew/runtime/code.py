"""What a step's function does, as data, so that an edit is noticed. Comments and line numbers don't count."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from types import CodeType
from typing import Any

from microcrew.runtime.content import SCALARS, content_of
from microcrew.runtime.syntax import syntax_of


class Bytecode:
    """A function's code and defaults, the constants that it closes over or reads from `self`, and the same of its
    helpers. Format 1 of the keys read it so: by bytecode, which every version of Python changes.
    """

    def of(self, fn: Callable[..., Any]) -> list[Any]:
        found: dict[Any, Any] = {}
        todo: list[Any] = [fn]
        while todo:
            fn = todo.pop()
            if isinstance(fn, functools.partial):
                found[fn] = _settings([fn.args, fn.keywords])
                todo.append(fn.func)
            elif inspect.ismethod(fn):
                if fn not in found:
                    state = getattr(fn.__self__, "__dict__", {})
                    found[fn] = [_constant(state[name]) for name in self.only_read(fn.__func__) if name in state]
                    todo += [fn.__func__, *self.siblings(fn)]
            elif not inspect.isfunction(fn):
                found[id(fn)] = getattr(fn, "__qualname__", type(fn).__qualname__)
                inner = (getattr(fn, "__wrapped__", None), fn.__call__)
                todo += [one for one in inner if inspect.isfunction(one) or inspect.ismethod(one)]
            elif fn not in found:
                closed = self.closed_over(fn)
                defaults = _settings([fn.__defaults__, fn.__kwdefaults__])
                found[fn] = [self.body(fn), defaults, *map(_constant, closed)]
                todo += self.helpers(fn, closed)
        return list(found.values())

    def body(self, fn: Any) -> Any:
        return _bytecode(fn.__code__)

    def helpers(self, fn: Any, closed: list[Any]) -> list[Any]:
        """The functions of its own module that it names, and those that it closes over."""
        named = [fn.__globals__.get(name) for name in self.names(fn.__code__)]
        own = [value for value in named if inspect.isfunction(value) and value.__module__ == fn.__module__]
        return own + [value for value in closed if inspect.isfunction(value)]

    def siblings(self, method: Any) -> list[Any]:
        """The other methods that a method calls."""
        return []

    def names(self, code: CodeType) -> list[str]:
        inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        return [*code.co_names, *(name for one in inner for name in self.names(one))]

    def only_read(self, fn: Any) -> list[str]:
        """The attributes and enclosed names that a function uses. Those that it assigns are its state."""
        assigned = [op.argval for op in dis.get_instructions(fn) if op.opname in ("STORE_DEREF", "STORE_ATTR")]
        return [name for name in (*fn.__code__.co_freevars, *self.names(fn.__code__)) if name not in assigned]

    def closed_over(self, fn: Any) -> list[Any]:
        values = []
        read = self.only_read(fn) if fn.__closure__ else []
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if name in read:
                with suppress(ValueError):  # not yet bound
                    values.append(cell.cell_contents)
        return values


class Source(Bytecode):
    """The same by its source, which outlasts an upgrade of Python. Our own functions count by their settings alone."""

    def body(self, fn: Any) -> Any:
        if is_ours(fn):
            return "microcrew"
        return syntax_of(fn, same_code=lambda one, other: _bytecode(one) == _bytecode(other)) or super().body(fn)

    def helpers(self, fn: Any, closed: list[Any]) -> list[Any]:
        names = [] if is_ours(fn) else self.names(fn.__code__)
        named = [fn.__globals__.get(name) for name in names]
        for kind in [value for value in named if inspect.isclass(value)]:
            named += [inspect.getattr_static(kind, name, None) for name in ("__init__", *names)]
        own = [value for value in named if _module_of(value) == fn.__module__]
        found = own + [value for value in closed if _module_of(value)]
        return [value if isinstance(value, functools.partial) else _function_in(value) for value in found]

    def siblings(self, method: Any) -> list[Any]:
        owner, fn = method.__self__, method.__func__
        named = [inspect.getattr_static(owner, name, None) for name in self.names(fn.__code__)]
        own = [value for value in named if _module_of(value) == fn.__module__ and not is_ours(fn)]
        return [_function_in(value).__get__(owner) for value in own]

    def names(self, code: CodeType) -> list[str]:
        return sorted(set(super().names(code)))  # their order differs between versions


def is_ours(fn: Any) -> bool:
    return str(getattr(fn, "__module__", "")).startswith("microcrew.")


def _function_in(value: Any) -> Any:
    """The function inside a tool, a step, a cache or another decorator, or None."""
    for _ in range(20):
        if inspect.isfunction(value):
            return value
        if isinstance(value, functools.partial):
            value = value.func
        elif isinstance(value, property):
            value = value.fget
        elif isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
            value = value.__func__
        elif is_ours(type(value)):
            value = getattr(value, "fn", None)
        else:
            value = inspect.getattr_static(value, "__wrapped__", None)
    return None


def _module_of(value: Any) -> str | None:
    fn = _function_in(value) if value is not None else None
    return fn.__module__ if fn else None


def _settings(value: Any) -> Any:
    return content_of(value, lambda part: type(part).__name__)


def _bytecode(code: CodeType) -> Any:
    return [code.co_code.hex(), code.co_names, [_constant(constant) for constant in code.co_consts]]


def _constant(value: Any) -> Any:
    if isinstance(value, CodeType):
        return _bytecode(value)
    if isinstance(value, tuple):
        return [_constant(part) for part in value]
    if isinstance(value, frozenset):
        return sorted(map(_constant, value), key=repr)
    return value if isinstance(value, (*SCALARS, complex)) else type(value).__name__
