"""Values as text for a model, and records as JSON for a store or a wire."""

from __future__ import annotations

import json
from collections.abc import Iterator
from enum import Enum
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from microcrew.records.attachment import Attachment
from microcrew.records.events import KINDS, Event, RunFinished

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")


def as_text(value: Any) -> str:
    """A string as it is, anything else as JSON, or failing that as it prints."""
    if isinstance(value, Enum):
        value = value.value
    if not isinstance(value, str):
        try:
            plain = jsonable(value)
        except RecursionError:  # it holds itself
            plain = str(value)
        value = plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
    return valid_unicode(value)


def valid_unicode(text: str) -> str:
    """Join split surrogate pairs and replace lone halves, which no encoder accepts."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def clip(text: str, limit: int) -> str:
    """At most `limit` characters of a text, and a marker that says how much is missing."""
    return text if len(text) <= limit else f"{text[:limit]}… [{len(text) - limit:,} more characters cut]"


def jsonable(value: Any) -> Any:
    """The nearest JSON value. What has none stands as it prints, and an iterator is not used up."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, dict):
        return {key if type(key) is str else as_text(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, Attachment):
        return value.as_json()
    if type(value).__module__.startswith("microcrew.records"):
        return jsonable(vars(value))
    if isinstance(value, Iterator):
        return str(value)
    from pydantic_core import to_jsonable_python

    try:
        return to_jsonable_python(value, fallback=str)
    except ValueError:  # bytes that are not text, or an object that holds itself
        return str(value)


def strict_json(value: Any) -> Any:
    """As other programs read JSON: with no NaN, and no half of a surrogate pair."""
    return json.loads(valid_unicode(json.dumps(jsonable(value), ensure_ascii=False)), parse_constant=lambda _: None)


def adapter(kind: type[T]) -> TypeAdapter[T]:
    """The validator that turns JSON values back into one of our records."""
    key: Any = kind
    return _adapter(key)


@lru_cache(maxsize=256)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    from pydantic import TypeAdapter

    return TypeAdapter(kind)


def dump_event(event: Event) -> dict[str, Any]:
    fields = vars(event) | {"result": None} if isinstance(event, RunFinished) else vars(event)
    return {"kind": event.kind, **jsonable(fields)}


def load_event(data: dict[str, Any]) -> Event:
    return adapter(KINDS[data["kind"]]).validate_python(data)


def problems(error: ValidationError) -> str:
    """A validation error in one line, for a model or a person to act on."""
    places = ((".".join(map(str, found["loc"])), found["msg"]) for found in error.errors())
    return clip("; ".join(f"{place}: {message}" if place else message for place, message in places), 1000)
