"""What a step's arguments and values hold, with their types kept apart."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from microcrew.records.attachment import Attachment
from microcrew.records.codec import jsonable
from microcrew.records.digests import digest

SCALARS = (str, int, float, bool, bytes, type(None))
_VALUE_MODULES = ("datetime", "decimal", "enum", "fractions", "pathlib", "uuid")


def content_of(value: Any, stand_in: Callable[[Any], str]) -> Any:
    """A value as JSON that keeps its types apart. An object with no JSON form is replaced by `stand_in(object)`."""

    def walk(part: Any) -> Any:
        kind = type(part)
        if kind in SCALARS:
            return part
        if isinstance(part, list | tuple):
            return [kind.__name__, *map(walk, part)]
        if isinstance(part, dict):
            return [kind.__name__, *([walk(key), walk(item)] for key, item in part.items())]
        if isinstance(part, set | frozenset):
            return [kind.__name__, *sorted(map(walk, part), key=repr)]
        if isinstance(part, Attachment):
            return [kind.__name__, part.digest]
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


class Objects:
    """An object with no JSON form stands for the call that made it. Any other such object matches nothing."""

    def __init__(self, earlier: Objects | None = None) -> None:
        self._made: dict[int, tuple[Any, str]] = dict(earlier._made) if earlier else {}  # by id

    def note_made(self, value: Any) -> None:
        def note(part: Any) -> str:
            self._made[id(part)] = (part, _unique())
            return ""

        content_of(value, note)

    def digest(self, value: Any) -> str:
        def stand_in(part: Any) -> str:
            return self._made[id(part)][1] if id(part) in self._made else _unique()

        return digest(content_of(value, stand_in))


def _unique() -> str:
    return os.urandom(8).hex()
