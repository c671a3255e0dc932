"""Reading a written tool, and running it in pydantic-monty: another process, with no files, network or environment."""

from __future__ import annotations

import ast
import builtins
import functools
import json
import operator
import re
import textwrap
from collections.abc import Collection, Generator
from dataclasses import dataclass
from datetime import datetime
from inspect import Parameter, Signature
from typing import Any, Literal, NamedTuple

from microcrew._messages import ToolResult
from microcrew._values import clip
from microcrew.errors import ToolError, describe, require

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


# Running written code in pydantic-monty: another process, with no files, network or environment.

MAX_OUTPUT = 100_000  # characters of a result, of what is printed, and of the arguments of a call to another tool
MODULES = {"__future__", "base64", "collections", "copy", "csv", "dataclasses", "datetime", "decimal", "functools"}
MODULES |= {"hashlib", "itertools", "json", "math", "random", "re", "statistics", "time", "typing", "unicodedata"}

# Values leave as JSON text, whose size can be checked before it is unfolded here.
PRELUDE = """
import json as _json
def _dump(value):
    return _json.dumps(value, ensure_ascii=False, default=lambda v: list(v) if isinstance(v, set) else str(v))
"""
_STAND_IN = "def {0}(*args, **kwargs):\n    return _reach(_dump(['{0}', args, kwargs]))\n"


class Reach(NamedTuple):
    """The code calls another tool, and waits for the result."""

    name: str
    args: list[Any]
    kwargs: dict[str, Any]


def steps(
    source: Source,
    arguments: dict[str, Any] | None,
    seconds: float,
    max_bytes: int,
    reachable: Collection[str] = (),
    now: datetime | None = None,
) -> Generator[Any, ToolResult | None, None]:
    """Call the function, or with no `arguments` run its examples. Yields each `Reach`, and last the value.

    The code stands still in between, and its time does not run. With `now`, its clock and its random numbers follow
    from that moment. This is monty's blocking API, since its async one can abort Python's exit.
    """
    monty = require("pydantic_monty", "sandbox")
    limits = {"max_feed_duration_secs": seconds, "max_total_sleep_secs": seconds, "max_memory": max_bytes}
    policy = {"datetime": now, "random_start": {"seed": now.isoformat()}} if now else {}
    printed = monty.CollectString(MAX_OUTPUT)
    try:
        with monty.Monty() as pool, pool.checkout(limits=limits, os_policy=policy) as session:
            session.feed_run(PRELUDE + "".join(_STAND_IN.format(name) for name in source.outside if name in reachable))
            at = session.feed_start(program(source, arguments) + "_output", print_callback=printed)
            while not isinstance(at, monty.MontyComplete):
                if getattr(at, "function_name", None) != "_reach":
                    at = at.resume_auto()  # refuses: an unknown name, a file, the environment
                    continue
                result = yield _reach(*at.args[:1])
                assert result
                failure = {"exception": RuntimeError(result.text)}
                at = at.resume(failure if result.failed else {"return_value": result.text})
    except monty.MontyError as error:
        raise ToolError(_explained(error, seconds, max_bytes)) from None
    value = read_output(at.output)
    yield printed.output or None if value is None else value


def program(source: Source, arguments: dict[str, Any] | None) -> str:
    """The code to run after the prelude. It leaves the value in `_output`."""
    if arguments is None:
        return f"{source.text}\n_output = 'null'\n"
    # The arguments are validated plain values. As literals they keep their tuples and their keys' types.
    return f"{source.code}\n_output = _dump({source.name}(**{arguments!a}))\n"


def read_output(text: object) -> Any:
    if not isinstance(text, str) or len(text) > MAX_OUTPUT:
        raise ToolError(f"The output is over the limit of {MAX_OUTPUT:,} characters.")
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ToolError(f"The output can't be read as JSON: {error}") from None


def _reach(text: object = None) -> Reach:
    match read_output(text):
        case [str(name), list(args), dict(kwargs)]:
            return Reach(name, args, kwargs)
    raise ToolError("Call other tools by their own names.")


def _explained(error: Any, seconds: float, max_bytes: int) -> str:
    """The same failure gives the same words, with no measured figure, so that a resumed run can replay what follows."""
    cause = error.exception()
    if isinstance(cause, TimeoutError) or getattr(error, "timed_out", False):
        return f"It was stopped at its time limit of {seconds:g} s."
    if isinstance(cause, MemoryError):
        return f"It was stopped at its limit of {max_bytes:,} bytes of memory or {MAX_OUTPUT:,} of printed output."
    lines = [frame.source_line for frame in getattr(error, "traceback", list)() if frame.source_line]
    place = "".join(f" (in `{line.strip()}`)" for line in lines[-1:] if "_dump(" not in line)
    hint = f". The sandbox has: {', '.join(sorted(MODULES)[1:])}." * isinstance(cause, ImportError)
    return clip(f"{error}{place}", 500) + hint
