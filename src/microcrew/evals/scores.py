"""Score functions: the default one, and what any must give."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError

from microcrew.records.errors import ConfigError
from microcrew.records.values import adapter, as_text, clip, jsonable
from microcrew.result import Result

EXPECTED = "expected"
Score = Callable[[Result, dict[str, Any]], Any]


def by_name(score: Score | Mapping[str, Score] | None) -> dict[str, Score]:
    scores = dict(score) if isinstance(score, Mapping) else {"score": equals_expected if score is None else score}
    if not (scores and all(map(callable, scores.values()))):
        raise ConfigError("score= takes a function of (result, case), or a dict of them. For a text, use rubric(text).")
    return scores


def as_number(value: Any) -> float:
    with suppress(TypeError):
        if 0 <= value <= 1:
            return float(value)
    raise ConfigError(f"It gave {clip(repr(value), 80)}. Return True, False or a number from 0 to 1.")


def equals_expected(result: Result, case: dict[str, Any]) -> bool:
    output = result.output
    expected = read_as(output, case[EXPECTED])
    if isinstance(output, str):
        output = output.strip()
    return bool(expected == output or jsonable(expected) == jsonable(output))


def read_as(output: Any, expected: Any) -> Any:
    """`expected` as a value of the output's type. In a table it is always text."""
    kind = type(output)
    if kind is str:
        return as_text(expected).strip()
    if output is None:
        return None if expected in ("", "null") else expected
    with suppress(ValueError, PydanticUserError):
        return adapter(kind).validate_python(expected)
    with suppress(ValueError, PydanticUserError):
        return adapter(kind).validate_json(expected)
    if expected in (None, "", "null") or not isinstance(expected, str):
        return expected
    raise ConfigError(f"The expected {clip(expected, 80)!r} can't be read as the output's type, {kind.__name__}.")
