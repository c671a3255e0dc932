"""JSON Schemas from Python types."""

from __future__ import annotations

import inspect
import typing
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema


class _Lean(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def json_schema(adapter: TypeAdapter[Any]) -> dict[str, Any]:
    """A schema without titles, and with its references written out, since some services drop them."""
    schema = adapter.json_schema(schema_generator=_Lean)
    named = schema.pop("$defs", {})
    for definition in (schema, *named.values()):
        definition.pop("title", None)
    recursive = False

    def expand(part: Any, within: tuple[str, ...]) -> Any:
        nonlocal recursive
        if isinstance(part, list):
            return [expand(item, within) for item in part]
        if not isinstance(part, dict):
            return part
        if isinstance(reference := part.get("$ref"), str):
            name = reference.rpartition("/")[2]
            if name not in within:
                beside = {key: value for key, value in part.items() if key != "$ref"}
                return expand(named[name] | beside, (*within, name))
            recursive = True
        if "propertyName" in part and "mapping" in part:  # a discriminator, whose mapping is made of references
            return {"propertyName": part["propertyName"]}
        return {key: expand(value, within) for key, value in part.items()}

    expanded: dict[str, Any] = expand(schema, ())
    return expanded | {"$defs": named} if recursive else expanded


def annotation(fn: Callable[..., Any], written: Any) -> Any:
    """Resolve a postponed annotation of `fn`, even one that names a class local to where `fn` was made."""
    fn = inspect.unwrap(getattr(fn, "func", fn))
    code, frame = getattr(fn, "__code__", None), inspect.currentframe()
    while frame and not any(constant is code for constant in frame.f_code.co_consts):
        frame = frame.f_back
    holder = type("Holder", (), {"__annotations__": {"it": Any if written is inspect.Parameter.empty else written}})
    local = dict(frame.f_locals) if frame and code else {}
    return typing.get_type_hints(holder, getattr(fn, "__globals__", {}), local, include_extras=True)["it"]


def validators_in(adapter: TypeAdapter[Any]) -> list[Any]:
    """The user's own functions that validating runs."""
    found = []
    seen: set[int] = set()
    todo: list[Any] = [adapter.core_schema]
    while todo:
        part = todo.pop()
        if id(part) in seen:
            continue
        seen.add(id(part))
        if isinstance(part, list | tuple):
            todo += part
        elif isinstance(part, dict):
            todo += [value for key, value in part.items() if key not in ("metadata", "serialization")]
            if callable(part.get("function")):
                found.append(part["function"])
            if part.get("post_init") and "cls" in part:
                found.append(getattr(part["cls"], "__post_init__", None) or part["cls"].model_post_init)
    return [fn for fn in found if not getattr(fn, "__module__", "pydantic").startswith("pydantic")]


def async_validator(validators: list[Any]) -> str:
    """The name of one whose coroutine pydantic would take for the value, or ""."""
    return next((fn.__name__ for fn in validators if inspect.iscoroutinefunction(fn)), "")
