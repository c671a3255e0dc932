"""Values as text for a model, and records as JSON for a store or a wire."""

from __future__ import annotations

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import TYPE_CHECKING, Any, TypeVar

from microcrew.records.attachment import JSON_KEY, Attachment
from microcrew.records.errors import GraphError
from microcrew.records.events import KINDS, Event, RunFinished
from microcrew.records.showing import show
from microcrew.records.showing import valid_unicode as valid_unicode

if TYPE_CHECKING:
    from pydantic import TypeAdapter, ValidationError

T = TypeVar("T")


def as_text(value: Any) -> str:
    """A value as a model would be shown it. This never fails: what no model can be shown stands as it prints."""
    try:
        return show(value, [])
    except GraphError:
        return str(value)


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
        return to_jsonable_python(value, fallback=_without_json)
    except ValueError:  # bytes that are not text, or an object that holds itself
        return str(value)


def _without_json(value: Any) -> Any:
    return value.as_json() if isinstance(value, Attachment) else str(value)


def with_attachments(value: Any) -> Any:
    """Plain JSON, with the attachments that `jsonable` wrote into it as they were."""
    if isinstance(value, list):
        return [with_attachments(item) for item in value]
    if not isinstance(value, dict):
        return value
    if JSON_KEY in value:
        return Attachment.from_json(value)
    return {key: with_attachments(item) for key, item in value.items()}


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
