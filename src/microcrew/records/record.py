"""Frozen dataclasses that are quick to define, and small, since a large run holds them by the hundred thousand."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, TypeVar, dataclass_transform

T = TypeVar("T")


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def record(kind: type[T]) -> type[T]:
    """Makes a frozen dataclass with slots of a subclass of `Record`."""
    return dataclasses.dataclass(frozen=True, slots=True, eq=False, repr=False)(kind)


class Record:
    """What `dataclass` would compile anew for each class, which is most of the time that importing us takes."""

    __slots__ = ()

    @property
    def __dict__(self) -> dict[str, Any]:  # type: ignore[override]
        """So that `vars()` works in spite of the slots."""
        return {field.name: getattr(self, field.name) for field in _fields(self.__class__)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple([getattr(self, field.name) for field in _fields(self.__class__)])

    def __repr__(self) -> str:
        shown = [f"{field.name}={getattr(self, field.name)!r}" for field in _fields(self.__class__) if field.repr]
        return f"{type(self).__name__}({', '.join(shown)})"

    def __eq__(self, other: Any) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return _compared(self) == _compared(other)

    def __hash__(self) -> int:
        return hash(_compared(self))


def _compared(value: Record) -> tuple[Any, ...]:
    return tuple([getattr(value, field.name) for field in _fields(value.__class__) if field.compare])


_fields: Any = functools.cache(dataclasses.fields)
