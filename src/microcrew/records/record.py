"""The base of the records that a large run holds by the hundred thousand."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any


class Record:
    """A dataclass with slots, which take a third less memory. `vars()` still gives its fields."""

    __slots__ = ()

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        return {name: getattr(self, name) for name in _field_names(type(self))}


@functools.cache
def _field_names(kind: Any) -> list[str]:
    return [field.name for field in dataclasses.fields(kind)]
