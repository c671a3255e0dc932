"""A function's syntax tree, in a form that is the same in every version of Python."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import warnings
from collections.abc import Iterator
from types import CodeType
from typing import Any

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
