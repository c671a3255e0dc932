"""JSON Schemas from Python types, and the reading of a model's arguments by them."""

from __future__ import annotations

import inspect
import json
import typing
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema

from microcrew.records.codec import problems
from microcrew.records.errors import ToolError

_JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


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
                return expand(named[name] | {k: v for k, v in part.items() if k != "$ref"}, (*within, name))
            recursive = True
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


class Arguments:
    """Reads what a model sent as the arguments that a function declares."""

    def __init__(self, fields: dict[str, tuple[Any, Any]], open_ended: bool) -> None:
        # Aliases, because a parameter may be called `json`, `schema` or `_id`, and a field may not.
        aliased: dict[str, Any] = {
            f"field_{index}": (Annotated[kind, Field(alias=name)], default)
            for index, (name, (kind, default)) in enumerate(fields.items())
        }
        config = ConfigDict(extra="allow" if open_ended else "forbid", coerce_numbers_to_str=True)
        self.adapter: TypeAdapter[Any] = TypeAdapter(create_model("Arguments", __config__=config, **aliased))
        self.names = dict(zip(aliased, fields, strict=True))
        self.optional = {name for name, (_, default) in fields.items() if default is not ...}
        self.always = {name for name, (_, default) in fields.items() if isinstance(default, FieldInfo)}

    @classmethod
    def of_function(
        cls, fn: Callable[..., Any], parameters: list[inspect.Parameter], notes: dict[str, str]
    ) -> Arguments:
        fields = {}
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                continue
            where = f"Parameter {parameter.name!r} of the tool {getattr(fn, '__name__', fn)!r}"
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
                raise ToolError(f"{where} can't be passed by name, as a model must. Make it an ordinary parameter.")
            try:
                kind = annotation(fn, parameter.annotation)
                TypeAdapter(kind).json_schema()
            except (NameError, PydanticUserError) as error:
                raise ToolError(
                    f"{where} has the type {parameter.annotation}, which has no JSON Schema. "
                    "Use str, int, float, bool, a list, a dict, a Literal, an enum or a pydantic model."
                ) from error
            if parameter.name in notes:
                kind = Annotated[kind, Field(description=notes[parameter.name])]
            fields[parameter.name] = (kind, ... if parameter.default is parameter.empty else parameter.default)
        return cls(fields, any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters))

    @classmethod
    def of_schema(cls, schema: dict[str, Any]) -> Arguments:
        """Checks each argument's presence, JSON type and enum. Deeper rules are the function's own affair."""
        required = schema.get("required", ())
        fields = {}
        for name, rule in (dict.fromkeys(required, True) | schema.get("properties", {})).items():
            rule = rule if isinstance(rule, dict) else {}
            kind: Any = _JSON_TYPES.get(str(rule.get("type")), Any)
            if kind is str and rule.get("enum"):
                kind = Literal[tuple(rule["enum"])]
            fields[name] = (kind, ... if name in required else None)
        return cls(fields, schema.get("additionalProperties") is not False)

    def read(self, sent: dict[str, Any]) -> dict[str, Any]:
        try:
            model = self.adapter.validate_python(sent)
        except ValidationError as error:
            if (mended := self._mend(sent, error)) == sent:
                raise ToolError(f"Invalid arguments. {problems(error)}") from None
            return self.read(mended)
        given = model.model_fields_set
        values = {name: getattr(model, key) for key, name in self.names.items() if key in given or name in self.always}
        return values | (model.model_extra or {})

    def _mend(self, sent: dict[str, Any], error: ValidationError) -> dict[str, Any]:
        """Undo two harmless slips: null for "left out", and a list or an object sent as a JSON string."""
        mended = dict(sent)
        for name in sent.keys() & {found["loc"][0] for found in error.errors() if found["loc"]}:
            if sent[name] is None and name in self.optional:
                del mended[name]
            elif isinstance(sent[name], str):
                with suppress(ValueError):
                    mended[name] = json.loads(sent[name])
        return mended
