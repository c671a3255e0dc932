"""Values as JSON that keeps their types. A user's class goes by its name: nothing is imported or unpickled."""

from __future__ import annotations

import builtins
import dataclasses
import itertools
import json
import sys
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Annotated, Any, get_args, get_origin

from pydantic import PydanticUserError, TypeAdapter

from microcrew.engine.scope import Stopped
from microcrew.records import errors
from microcrew.records.attachment import JSON_KEY, Attachment
from microcrew.records.codec import adapter, jsonable
from microcrew.temporal import tags

_SCALARS = (str, int, float, bool, type(None))
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_DICTS: dict[str, Any] = {"Counter": Counter, "OrderedDict": OrderedDict}


class Values:
    """The codec of one crew. `annotations` are the types that its nodes declare, which win over namesakes."""

    def __init__(self, annotations: Iterable[Any]) -> None:
        self._declared = dict(pair for annotation in annotations for pair in _classes_in(annotation))
        self._found: dict[tuple[str, str], type] = {}

    def dumps(self, value: Any, strict: bool = True) -> str:
        """What has no JSON form is a `NodeError`, or if not `strict`, stands as it prints."""
        return json.dumps(self._pack(value, strict), separators=(",", ":"))

    def loads(self, text: str) -> Any:
        return self._unpack(json.loads(text))

    def _pack(self, value: Any, strict: bool) -> Any:
        kind = type(value)
        if kind in _SCALARS:
            return value
        if kind in _COLLECTIONS.values():
            return [kind.__name__, *(self._pack(item, strict) for item in value)]
        if kind is dict:
            return ["dict", *([self._pack(key, strict), self._pack(item, strict)] for key, item in value.items())]
        if kind in tags.TAGS:
            names = getattr(kind, "_fields", None) or [field.name for field in dataclasses.fields(kind)]
            return ["record", tags.TAGS[kind], {name: self._pack(getattr(value, name), strict) for name in names}]
        if kind is Attachment:
            return ["attachment", value.data_url, value.name]
        if kind in _DICTS.values():
            return ["special dict", kind.__name__, self._pack(dict(value), strict)]
        if kind is Stopped:
            return ["stopped", self._pack(value.failures, strict), self._pack(value.partial, strict)]
        if isinstance(value, Exception):
            return ["error", str(value), *(base.__name__ for base in kind.__mro__)]
        if dataclasses.is_dataclass(kind):
            fields = {field.name: self._pack(getattr(value, field.name), strict) for field in dataclasses.fields(kind)}
            return ["fields", kind.__module__, kind.__qualname__, fields]
        with suppress(PydanticUserError, ValueError):
            if not hasattr(value, "get_secret_value"):  # it would arrive as asterisks
                text = self._adapter(kind).dump_json(value, round_trip=True).decode()
                return ["json", kind.__module__, kind.__qualname__, text]
        if not strict:
            return self._pack(jsonable(value), strict)
        raise errors.NodeError(
            f"a {kind.__name__} can't travel as JSON to another machine. Pass plain data, a pydantic model or a "
            "dataclass, and read secrets from the workers' environment."
        )

    def _unpack(self, data: Any) -> Any:
        match data:
            case ["dict", *pairs]:
                return {self._unpack(key): self._unpack(item) for key, item in pairs}
            case ["record", tag, fields]:
                return tags.CLASSES[tag](**self._unpack_fields(fields))
            case ["fields", module, name, fields] if module.startswith("microcrew.") and name in tags.FORMAT_1:
                return tags.from_format_1(name, self._unpack_fields(fields))
            case ["attachment", data_url, name]:
                return Attachment.from_json({JSON_KEY: data_url, "name": name})
            case ["special dict", name, items]:
                return _DICTS[name](self._unpack(items))
            case ["stopped", failures, partial]:
                return Stopped(self._unpack(failures), self._unpack(partial))
            case ["error", message, *names]:
                return _error(message, names)
            case ["fields", module, name, fields] if dataclasses.is_dataclass(kind := self._class(module, name)):
                value = object.__new__(kind)  # its __post_init__ has run already
                for field, item in fields.items():
                    object.__setattr__(value, field, self._unpack(item))
                return value
            case ["json", module, name, text]:
                return self._adapter(self._class(module, name)).validate_json(text, by_name=True)
            case [collection, *items]:
                return _COLLECTIONS[collection](map(self._unpack, items))
        return data

    def _unpack_fields(self, fields: dict[str, Any]) -> dict[str, Any]:
        return {name: self._unpack(item) for name, item in fields.items()}

    def _adapter(self, kind: type) -> TypeAdapter[Any]:
        try:
            return adapter(kind)
        except PydanticUserError:  # a step's annotation may say how, with a serialiser of its own
            return adapter(self._declared.get(kind, kind))

    def _class(self, module: str, name: str) -> type:
        """The file that one side runs as `__main__`, the other imports under its own name."""
        if (module, name) not in self._found:
            likely: list[Any] = [*self._declared, getattr(sys.modules.get(module), name, None)]
            for kind in itertools.chain(likely, _subclasses(object)):
                named = isinstance(kind, type) and kind.__qualname__ == name
                if named and (kind.__module__ == module or "__main__" in (kind.__module__, module)):
                    return self._found.setdefault((module, name), kind)
            raise errors.ConfigError(f"The class {module}.{name} is unknown here. Import it in the crew's file.")
        return self._found[module, name]


def _classes_in(annotation: Any) -> Iterator[tuple[type, Any]]:
    kind = get_args(annotation)[0] if get_origin(annotation) is Annotated else annotation
    if isinstance(kind, type):
        yield kind, annotation
    for part in get_args(annotation):
        if part is not kind:
            yield from _classes_in(part)


def _subclasses(kind: type) -> Iterator[type]:
    subclasses: list[type] = type.__subclasses__(kind)
    for subclass in reversed(subclasses):  # of namesakes, as after a notebook cell has run twice, the latest
        yield subclass
        yield from _subclasses(subclass)


def _error(message: str, names: list[str]) -> Exception:
    """An error that prints as the original did, and descends from the nearest of ours or Python's that it did."""
    known = [getattr(errors, name, None) or getattr(builtins, name, None) for name in names if "Group" not in name]
    base = next(kind for kind in known if isinstance(kind, type) and issubclass(kind, Exception))
    error = base.__new__(base)
    error.args = (message,)
    if base.__name__ != names[0] or str(error) != message:
        kind: Any = type(names[0], (base,), {"__str__": lambda _: message})
        error = kind.__new__(kind, message)
    return error
