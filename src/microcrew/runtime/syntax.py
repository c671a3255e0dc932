"""A function's syntax tree, in a form that is the same in every version of Python."""

from __future__ import annotations

import ast
import functools
import linecache
import warnings
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

_Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_NO_MEANING = ("ctx", "kind", "type_comment", "annotation", "returns")


def syntax_of(fn: Any, same_code: Callable[[CodeType, CodeType], bool]) -> Any:
    """None if there is no source, or if the file was edited after `fn` was made from it."""
    code = fn.__code__
    linecache.checkcache(code.co_filename)
    definitions, codes = _read("".join(linecache.getlines(code.co_filename, fn.__globals__)))
    place = (code.co_name, code.co_firstlineno)
    for position, compiled in enumerate(codes.get(place, ())):  # several lambdas may share a line
        if same_code(compiled, code) and place in definitions:
            return [position, *(_meaning(one) for one in definitions[place])]
    return None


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
    for code in _inside(module):
        codes.setdefault((code.co_name, code.co_firstlineno), []).append(code)
    return definitions, codes


def _inside(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _inside(constant)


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
