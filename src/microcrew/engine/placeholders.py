"""`{name}` and `{name.field}` in a node's texts."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

from microcrew.graph.node import LATER
from microcrew.records.attachment import Attachment
from microcrew.records.errors import GraphError
from microcrew.records.values import clip, show

_NAME = r"[^\W\d]\w*(?:\.\w+(?:[ -]\w+)*)*"  # a field may be a table's column, such as `item.First name`
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")


def find(text: str) -> list[str]:
    """The placeholders in a text, without their braces."""
    return [name for _, name in _PLACEHOLDER.findall(text) if name] if "{" in text else []


def input_of(placeholder: str) -> str:
    return placeholder.partition(".")[0]


def validate(node: str, placeholders: list[str], inputs: Mapping[str, Any]) -> None:
    """Raise a `GraphError` for one that can't be filled. With no inputs at all, texts are sent as they are."""
    if all(value is LATER for value in inputs.values()):
        return
    for placeholder in placeholders:
        value = inputs.get(input_of(placeholder), LATER)
        if "." not in placeholder and placeholder not in inputs:
            raise GraphError(
                f"{node!r} mentions {{{placeholder}}}, which is not an input ({', '.join(map(str, inputs))}). "
                f"Pass it to run(), or write {{{{{placeholder}}}}} to mean the text itself."
            )
        if value is not LATER:
            try:
                show(follow(placeholder, inputs), [])
            except GraphError as error:
                raise GraphError(f"{node!r} mentions {{{placeholder}}}. {error}") from None


def fill(text: str, inputs: Mapping[str, Any], attachments: list[Attachment]) -> str:
    """Replace each placeholder, in one pass, so that braces within a value stay as they are."""

    def value(found: re.Match[str]) -> str:
        escaped, placeholder = found.groups()
        if escaped and ("." not in escaped or input_of(escaped) in inputs):
            return f"{{{escaped}}}"
        if placeholder and input_of(placeholder) in inputs:
            return show(follow(placeholder, inputs), attachments)
        return found[0]

    return _PLACEHOLDER.sub(value, text) if inputs and "{" in text else text


def follow(placeholder: str, inputs: Mapping[str, Any]) -> Any:
    reached, *steps = placeholder.split(".")
    value = inputs[reached]
    for step in steps:
        has_keys = hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")
        names = value.keys() if has_keys else _fields(value)
        public = {str(name): name for name in names if not str(name).startswith("_")}
        if step not in public:
            there = clip(", ".join(public), 300) or f"none, since it is a {type(value).__name__}"
            raise GraphError(f"{{{reached}}} has no key or field {step!r}. It has: {there}.")
        value = value[public[step]] if has_keys else getattr(value, step)
        reached += f".{step}"
    return value


def _fields(value: Any) -> list[str]:
    """The attributes that hold data: never a method."""
    kind = type(value)
    names = [*getattr(value, "__dict__", ()), *getattr(kind, "_fields", ()), *getattr(kind, "__slots__", ())]
    names += getattr(value, "model_extra", None) or ()
    names += [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    data = [name for name in dict.fromkeys(names) if not callable(getattr(value, name, None))]
    properties = [name for name, one in vars(kind).items() if isinstance(one, property | functools.cached_property)]
    return data + properties
