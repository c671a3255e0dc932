"""What a step's function does, as data, so that an edit is noticed. Comments and line numbers don't count."""

from __future__ import annotations

import ast
import dis
import functools
import inspect
import linecache
import warnings
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import CodeType
from typing import Any

from microcrew._values import SCALARS, content_of, digest, hasher


class Code:
    """A function's source and that of its helpers, and the constants that they read.

    The constants are defaults, enclosed variables, attributes of `self` and the globals of the function's module.
    Our own functions count by their settings alone, so that an upgrade repeats no step.
    """

    def __init__(self, fn: Callable[..., Any]) -> None:
        self._read: dict[str, Any] = {}
        self._changed: set[str] = set()
        self.digest = digest(self._describe(fn))

    @property
    def constants(self) -> dict[str, str]:
        """The fingerprint of each, by name. What the code itself changes, such as a log, is no constant."""
        unchanged = {name: value for name, value in self._read.items() if name.partition(" ")[0] not in self._changed}
        return {name: hasher(content_of(value, _name_of)).hexdigest() for name, value in unchanged.items()}

    def _describe(self, fn: Any) -> list[Any]:
        found: dict[Any, Any] = {}
        todo = [fn]
        while todo:
            fn = todo.pop()
            if isinstance(fn, functools.partial):
                found[fn] = self.defaults([fn.args, fn.keywords])
                todo.append(fn.func)
            elif inspect.ismethod(fn):
                if fn not in found:
                    state = getattr(fn.__self__, "__dict__", {})
                    read = [name for name in self.only_read(fn.__func__) if name in state]
                    found[fn] = [self.constant(name, state[name], fn) for name in read]
                    todo += [fn.__func__, *self.siblings(fn)]
            elif not inspect.isfunction(fn):
                found[id(fn)] = getattr(fn, "__qualname__", type(fn).__qualname__)
                inner = (getattr(fn, "__wrapped__", None), fn.__call__)
                todo += [one for one in inner if inspect.isfunction(one) or inspect.ismethod(one)]
            elif fn not in found:
                closed = self._closed_over(fn)
                found[fn] = [self.body(fn), self.defaults([fn.__defaults__, fn.__kwdefaults__])]
                found[fn] += [self.constant(name, value, fn) for name, value in closed.items()]
                todo += self.helpers(fn, list(closed.values()))
        return list(found.values())

    def constant(self, name: str, value: Any, reader: Any) -> Any:
        """Note a value that a function reads. It is no part of the digest of the code."""
        if type(value) in SCALARS or not is_ours(reader):
            self._read[f"{name} {len(self._read)}"] = value

    def defaults(self, values: list[Any]) -> Any:
        if any(values):
            self.constant("defaults", values, None)

    def body(self, fn: Any) -> Any:
        if is_ours(fn):
            return "microcrew"
        self._changed |= names_changed_by(fn)
        for name in _globals_of(fn.__code__):
            value = fn.__globals__.get(name, fn)
            if not (callable(value) or inspect.ismodule(value)):
                self.constant(name, value, fn)
        return syntax_of(fn) or bytecode(fn.__code__)

    def helpers(self, fn: Any, closed: list[Any]) -> list[Any]:
        """The functions of its own module that it names, and those that it closes over."""
        names = [] if is_ours(fn) else self.names(fn.__code__)
        named = [fn.__globals__.get(name) for name in names]
        for kind in [value for value in named if inspect.isclass(value)]:
            named += [inspect.getattr_static(kind, name, None) for name in ("__init__", *names)]
        own = [value for value in named if _module_of(value) == fn.__module__]
        found = own + [value for value in closed if _module_of(value)]
        return [value if isinstance(value, functools.partial) else _function_in(value) for value in found]

    def siblings(self, method: Any) -> list[Any]:
        """The other methods that a method calls."""
        owner, fn = method.__self__, method.__func__
        named = [inspect.getattr_static(owner, name, None) for name in self.names(fn.__code__)]
        own = [value for value in named if _module_of(value) == fn.__module__ and not is_ours(fn)]
        return [_function_in(value).__get__(owner) for value in own]

    def names(self, code: CodeType) -> list[str]:
        """They are sorted, since their order differs between versions of Python."""
        return sorted({name for one in nested(code) for name in one.co_names})

    def only_read(self, fn: Any) -> list[str]:
        """The attributes and enclosed names that a function uses. Those that it assigns are its state."""
        assigned = [op.argval for op in dis.get_instructions(fn) if op.opname in ("STORE_DEREF", "STORE_ATTR")]
        return [name for name in (*fn.__code__.co_freevars, *self.names(fn.__code__)) if name not in assigned]

    def _closed_over(self, fn: Any) -> dict[str, Any]:
        values = {}
        read = self.only_read(fn) if fn.__closure__ else []
        for name, cell in zip(fn.__code__.co_freevars, fn.__closure__ or (), strict=True):
            if name in read:
                with suppress(ValueError):  # It is not bound yet.
                    values[name] = cell.cell_contents
        return values


def is_ours(fn: Any) -> bool:
    return str(getattr(fn, "__module__", "")).startswith("microcrew.")


def _name_of(part: Any) -> str:
    return str(part.__qualname__ if inspect.isfunction(part) or inspect.isclass(part) else type(part).__name__)


@functools.lru_cache(maxsize=1024)
def _globals_of(code: CodeType) -> list[str]:
    operations = (op for one in nested(code) for op in dis.get_instructions(one))
    return sorted({op.argval for op in operations if op.opname == "LOAD_GLOBAL"})


def _function_in(value: Any) -> Any:
    """The function inside a tool, a step, a cache or another decorator, or None."""
    for _ in range(20):
        if value is None or inspect.isfunction(value):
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
    fn = _function_in(value)
    return fn.__module__ if fn else None


# A function's syntax tree, in a form that is the same in every version of Python.

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NO_MEANING = ("ctx", "kind", "type_comment", "annotation", "returns")
_MUTATORS = {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft"}
_MUTATORS |= {"remove", "reverse", "setdefault", "sort", "subtract", "update"}


def syntax_of(fn: Any) -> Any:
    """None if there is no source, or if the file was edited after `fn` was made from it."""
    position, definitions = _definitions_of(fn)
    return [position, *map(_meaning, definitions)] if definitions else None


def names_changed_by(fn: Any) -> set[str]:
    """The variables and attributes that a function assigns to or changes in place, as in `log.append(line)`."""
    changed: set[str] = set()
    for node in (node for definition in _definitions_of(fn)[1] for node in ast.walk(definition)):
        if isinstance(node, ast.Global | ast.Nonlocal):
            changed.update(node.names)
        elif isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            changed.update(_names_on_the_way_to(node))
        elif isinstance(node, ast.Attribute) and node.attr in _MUTATORS:
            changed.update(_names_on_the_way_to(node.value))
    return changed


def _names_on_the_way_to(node: ast.expr) -> Iterator[str]:
    while isinstance(node, ast.Subscript | ast.Attribute):
        if isinstance(node, ast.Attribute):
            yield node.attr
        node = node.value
    if isinstance(node, ast.Name):
        yield node.id


def cells_read_by(fn: Any, parameter: str) -> set[str] | None:
    """The columns that a function reads, if it only uses this parameter as in `row["a"]` or `row.get("a")`."""
    is_plain = inspect.isfunction(fn) and parameter in fn.__code__.co_varnames[: _count_of_named(fn.__code__)]
    definitions = _definitions_of(fn)[1] if is_plain else []
    uses, columns = 0, []
    for node in (node for definition in definitions for node in ast.walk(definition)):
        match node:
            case ast.Name(name) if name == parameter:
                uses += 1
            case ast.Subscript(ast.Name(name), ast.Constant(str(column))) | ast.Call(
                ast.Attribute(ast.Name(name), "get"), [ast.Constant(str(column)), *_]
            ) if name == parameter:
                columns.append(column)
    return set(columns) if definitions and uses == len(columns) else None


def _count_of_named(code: CodeType) -> int:
    return code.co_argcount + code.co_kwonlyargcount


def _definitions_of(fn: Any) -> tuple[int, list[_Definition]]:
    """Several lambdas may share a line, so this gives them all, and the position of `fn` among them."""
    code = fn.__code__
    linecache.checkcache(code.co_filename)
    definitions, codes = _read("".join(linecache.getlines(code.co_filename, fn.__globals__)))
    place = (code.co_name, code.co_firstlineno)
    for position, compiled in enumerate(codes.get(place, ())):
        if bytecode(compiled) == bytecode(code):
            return position, definitions.get(place, [])
    return 0, []


def bytecode(code: CodeType) -> Any:
    return [code.co_code.hex(), code.co_names, [literal(constant) for constant in code.co_consts]]


def literal(value: Any) -> Any:
    if isinstance(value, CodeType):
        return bytecode(value)
    if isinstance(value, tuple):
        return [literal(part) for part in value]
    if isinstance(value, frozenset):
        return sorted(map(literal, value), key=repr)
    return value if isinstance(value, str | bytes | int | float | complex | None) else type(value).__name__


@functools.lru_cache(maxsize=16)
def _read(source: str) -> tuple[dict[Any, list[_Definition]], dict[Any, list[CodeType]]]:
    """A file's functions by name and line: as written, and as compiled."""
    definitions: dict[Any, list[_Definition]] = {}
    codes: dict[Any, list[CodeType]] = {}
    try:
        with warnings.catch_warnings(action="ignore"):  # they were shown when it was imported
            tree = ast.parse(source)
            module = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError):
        return definitions, codes
    for node in ast.walk(tree):
        if isinstance(node, _Definition):
            line = min(one.lineno for one in (node, *getattr(node, "decorator_list", ())))
            definitions.setdefault((getattr(node, "name", "<lambda>"), line), []).append(node)
    for code in nested(module):
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return definitions, codes


def nested(code: CodeType) -> Iterator[CodeType]:
    """Some code, and that of all the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def _meaning(definition: _Definition) -> Any:
    body: Any = definition.body
    if not isinstance(definition, ast.Lambda) and ast.get_docstring(definition) is not None:
        body = body[1:]
    return [_plain(definition.args), _plain(body)]


def _plain(node: Any) -> Any:
    """Empty fields are left out, since each version adds some."""
    if isinstance(node, list):
        return [_plain(item) for item in node]
    if isinstance(node, ast.JoinedStr):  # some versions put empty strings between its parts
        return ["f", *(_plain(part) for part in node.values if getattr(part, "value", None) != "")]
    if not isinstance(node, ast.AST):
        return repr(node)
    fields = {name: value for name, value in ast.iter_fields(node) if name not in _NO_MEANING}
    return [type(node).__name__, {name: _plain(value) for name, value in fields.items() if value not in (None, [])}]
