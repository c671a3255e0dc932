"""Reading a written tool from its syntax tree. No part of it is evaluated, not even an annotation or a default."""

from __future__ import annotations

import ast
import builtins
import functools
import operator
import re
import textwrap
from dataclasses import dataclass
from inspect import Parameter, Signature
from typing import Any, Literal

from microcrew.records.errors import ToolError, describe

MAX_SOURCE = 20_000  # characters
NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
_TYPES: dict[str, Any] = {kind.__name__: kind for kind in (str, int, float, bool, list, dict, tuple, Any)}
_TYPES |= {"List": list, "Dict": dict, "Tuple": tuple, "None": None, "...": ...}


@dataclass(frozen=True)
class Source:
    """One documented function with typed parameters, what it needs, and then its example calls."""

    name: str
    text: str
    code: str  # the text without the examples
    doc: str
    signature: Signature
    modules: frozenset[str]  # that it imports
    outside: tuple[str, ...]  # functions that it calls and does not define, which can only be other tools
    opens_files: bool


def read_source(text: str, name: str | None = None) -> Source:
    """The tool is the function of that name, or else the last documented one that no other function calls."""
    if not isinstance(text, str):
        raise ToolError(f"A tool's source is text, not {type(text).__name__}. Try inspect.getsource(function).")
    text = textwrap.dedent(text.replace("\r\n", "\n").strip("\ufeff")).strip("\n").rstrip() + "\n"
    tree = _parse(text)
    functions = [f for f in tree.body if isinstance(f, ast.FunctionDef) and NAME.fullmatch(f.name)]
    if not (functions := [f for f in functions if name in (None, f.name)]):
        raise ToolError(f"The source must define a function: def {name or 'name'}(...).")
    helpers = {called for f in functions for called in _called(f) - {f.name}}
    function = max(reversed(functions), key=lambda f: (bool(ast.get_docstring(f)), f.name not in helpers))
    if not (doc := ast.get_docstring(function)):
        raise ToolError(f"{function.name} has no docstring. Add one that says what it does.")
    loose = [part for part in tree.body if not isinstance(part, ast.FunctionDef | ast.ClassDef)]
    examples = next((part.lineno for part in loose if function.name in _called(part)), None)
    if examples and examples < function.lineno:
        raise ToolError(f"Line {examples} calls {function.name} too early. Define it once, then give the examples.")
    code = "\n".join(text.split("\n")[: examples - 1]) if examples else text
    nodes = list(ast.walk(tree))
    modules = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    modules += [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    bound |= {getattr(node, key, None) for node in nodes for key in ("name", "asname")}  # type: ignore[misc]
    bound |= {node.arg for node in nodes if isinstance(node, ast.arg)}
    outside = tuple(sorted(_called(tree) - bound - set(vars(builtins))))
    tops = frozenset(module.partition(".")[0] for module in modules)
    return Source(function.name, text, code, doc, _signature(function), tops, outside, "open" in _called(tree) - bound)


def _parse(text: str) -> ast.Module:
    if len(text) > MAX_SOURCE:
        raise ToolError(f"The source has {len(text):,} characters, and the limit is {MAX_SOURCE:,}. Shorten it.")
    if unseen := [c for c in text if not c.isprintable() and c not in "\n\t"]:  # a person may have to review it
        raise ToolError(f"The source holds the invisible character {unseen[0]!a}. Remove it, or write it escaped.")
    try:
        return ast.parse(text)
    except (SyntaxError, RecursionError, MemoryError) as error:
        raise ToolError(f"The source is not valid Python. {describe(error)}") from None


def _called(tree: ast.AST) -> set[str]:
    return {node.func.id for node in ast.walk(tree) if isinstance(node, ast.Call) and isinstance(node.func, ast.Name)}


def _signature(function: ast.FunctionDef) -> Signature:
    given = function.args
    if given.posonlyargs or given.vararg or given.kwarg:
        raise ToolError(f"{function.name} may have only named parameters, with no /, *args or **kwargs.")
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults, *given.kw_defaults]
    parameters = {}
    for arg, default in zip([*given.args, *given.kwonlyargs], defaults, strict=True):
        try:
            kind = _type(arg.annotation)
        except (KeyError, TypeError, RecursionError):
            raise ToolError(
                f"The parameter {arg.arg} of {function.name} needs a type: str, int, float, bool, list or dict."
            ) from None
        # A default is only shown. An argument that is left out stays out, and the function fills it in.
        shown = default.value if isinstance(default, ast.Constant) else None if default else Parameter.empty
        parameters[arg.arg] = Parameter(arg.arg, Parameter.KEYWORD_ONLY, default=shown, annotation=kind)
    return Signature(list(parameters.values()))


def _type(node: ast.expr | None) -> Any:
    match node:
        case ast.BinOp(left, ast.BitOr(), right):
            return _type(left) | _type(right)
        case ast.Subscript(outer, inner):
            parts, head = inner.elts if isinstance(inner, ast.Tuple) else [inner], ast.unparse(outer).split(".")[-1]
            if head == "Literal" and all(isinstance(part, ast.Constant) for part in parts):
                return Literal[*(getattr(part, "value", None) for part in parts)]
            if head == "Union":
                return functools.reduce(operator.or_, map(_type, parts))
            return _type(inner) | None if head == "Optional" else _TYPES[head][*map(_type, parts)]
    return _TYPES[ast.unparse(node).removeprefix("typing.") if node else ""]
