"""A function that a node calls through the seam, and its value as JSON, for a store or another machine."""

from __future__ import annotations

import json
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from microcrew.records.attachment import JSON_KEY, Attachment
from microcrew.records.codec import adapter
from microcrew.records.errors import NodeError

_TYPE_KEY = "$dict"
# Kinds of dict that equal a plain one, so that JSON would change them unnoticed.
_DICTS: dict[str, Callable[[Any], Any]] = {
    "Counter": Counter,
    "OrderedDict": OrderedDict,
    "defaultdict(int)": lambda items: defaultdict(int, items),
    "defaultdict(float)": lambda items: defaultdict(float, items),
    "defaultdict(list)": lambda items: defaultdict(list, items),
    "defaultdict(dict)": lambda items: defaultdict(dict, items),
}


@dataclass(eq=False)
class Function:
    """`returns` is the type by which its value is stored. With `Any`, the value must be plain JSON."""

    name: str
    fn: Callable[..., Any]
    returns: Any = Any
    check: Callable[..., Any] | None = None  # the user's `check=`, if `fn` only wraps that

    @property
    def is_check(self) -> bool:
        return self.check is not None

    @property
    def code(self) -> Callable[..., Any]:
        """The function whose code counts in the call's key."""
        return self.check or self.fn

    def dump(self, value: Any) -> str:
        try:
            if self.returns is Any:
                text = json.dumps(_marked(value))
            else:
                text = adapter(self.returns).dump_json(value, warnings="error", round_trip=True).decode()
            if self.load(text) != value:
                raise ValueError("JSON would change it")
            return text
        except Exception as error:
            raise NodeError(
                f"the step {self.name!r} returned a {type(value).__name__}, which can't travel as JSON to a store or "
                f"another machine ({str(error).splitlines()[0]}). Give it a return annotation that fits and that "
                "pydantic can serialise, or return plain data, such as a file's path."
            ) from error

    def load(self, text: str) -> Any:
        if self.returns is Any:
            return json.loads(text, object_hook=_unmarked)
        return adapter(self.returns).validate_json(text, by_name=True)


def _marked(value: Any) -> Any:
    if isinstance(value, Attachment):
        return value.as_json()
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if not isinstance(value, dict):
        return value
    items = {key: _marked(item) for key, item in value.items()}
    kind = type(value).__name__
    if isinstance(value, defaultdict):
        kind += f"({getattr(value.default_factory, '__name__', '')})"
    return {_TYPE_KEY: kind, "items": items} if kind in _DICTS else items


def _unmarked(value: dict[str, Any]) -> Any:
    if JSON_KEY in value:
        return Attachment.from_json(value)
    return _DICTS[value[_TYPE_KEY]](value["items"]) if _TYPE_KEY in value else value
