"""Running written code in pydantic-monty: another process, with no files, network or environment."""

from __future__ import annotations

import json
from collections.abc import Collection, Generator
from datetime import datetime
from typing import Any, NamedTuple

from microcrew.meta.source import Source
from microcrew.records.calls import ToolResult
from microcrew.records.errors import ToolError, require
from microcrew.records.values import clip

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
