"""Reading what a model sent as the arguments that a function declares."""

from __future__ import annotations

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from microcrew.records.errors import ToolError
from microcrew.records.values import is_secret, problems
from microcrew.tools.inputs import FROM_THE_RUN
from microcrew.tools.schema import annotation, async_validator, json_schema, validators_in

_JSON_TYPES = {"string": str, "integer": int, "number": int | float, "boolean": bool, "array": list, "object": dict}


class Arguments:
    """`fields` has each parameter's type and default, which is `...` if there is none."""

    def __init__(self, fields: dict[str, tuple[Any, Any]], open_ended: bool) -> None:
        self.optional = {name for name, (_, default) in fields.items() if default is not ...}
        self.always = {name for name, (_, default) in fields.items() if isinstance(default, FieldInfo)}
        self.defaults = {name: fields[name][1] for name in fields if name in self.optional - self.always}
        self.defaults = {name: default for name, default in self.defaults.items() if default is not None}
        self.run_inputs = {name: name not in self.optional for name, (kind, _) in fields.items() if _is_input(kind)}
        # Aliases, because a parameter may be called `json`, `schema` or `_id`, and a field may not.
        aliased: dict[str, Any] = {}
        for index, (name, (kind, default)) in enumerate(fields.items()):
            if name in self.run_inputs:
                kind = SkipJsonSchema[kind]  # type: ignore[misc, valid-type]
            aliased[f"field_{index}"] = (Annotated[kind, Field(alias=name)], default)
        config = ConfigDict(
            extra="allow" if open_ended else "forbid", coerce_numbers_to_str=True, arbitrary_types_allowed=True
        )
        self.adapter: TypeAdapter[Any] = TypeAdapter(create_model("Arguments", __config__=config, **aliased))
        self.names = dict(zip(aliased, fields, strict=True))
        validators = validators_in(self.adapter)
        if name := async_validator(validators):
            raise ToolError(f"The validator {name} is async, which pydantic can't await. Do that check in the tool.")
        self.may_block = bool(validators)

    @classmethod
    def of_function(
        cls, fn: Callable[..., Any], parameters: list[inspect.Parameter], notes: dict[str, str]
    ) -> Arguments:
        fields = {}
        for parameter in parameters:
            if parameter.kind is parameter.VAR_KEYWORD:
                continue
            kind = _type_of(fn, parameter)
            if note := notes.get(parameter.name) or _note_in(kind):
                kind = Annotated[kind, Field(description=note)]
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

    def schema(self) -> dict[str, Any]:
        """What a model is told."""
        schema = {"required": [], **json_schema(self.adapter)}
        schema.pop("additionalProperties", None)
        return schema

    def read(self, sent: dict[str, Any]) -> dict[str, Any]:
        try:
            model = self._validate(sent)
        except ValidationError as error:
            repaired = self._repair(sent, error)
            if all(name in repaired and repaired[name] is sent[name] for name in sent):
                raise ToolError(f"Invalid arguments. {problems(error)}") from None
            return self.read(repaired)
        given = model.model_fields_set
        values = {name: getattr(model, key) for key, name in self.names.items() if key in given or name in self.always}
        return values | (model.model_extra or {})

    def _validate(self, sent: dict[str, Any]) -> Any:
        """A strict type takes a date or a tuple from JSON, but not from the text or the list that spells it."""
        try:
            return self.adapter.validate_python(sent)
        except ValidationError as error:
            if not any(found["type"].endswith(("_type", "is_instance_of")) for found in error.errors()):
                raise
            with suppress(TypeError, ValueError):
                return self.adapter.validate_json(json.dumps(sent))
            raise

    def _repair(self, sent: dict[str, Any], error: ValidationError) -> dict[str, Any]:
        """Undo harmless mismatches: null for "left out", JSON sent as a string, and a `SecretStr` for a `str`."""
        repaired = dict(sent)
        faulty = {found["loc"][0] for found in error.errors() if found["loc"]}
        for name in sent.keys() & faulty:
            if sent[name] is None and name in self.optional:
                del repaired[name]
            elif is_secret(sent[name]):
                repaired[name] = sent[name].get_secret_value()
            elif isinstance(sent[name], str):
                with suppress(ValueError):
                    repaired[name] = json.loads(sent[name])
        return repaired


def _type_of(fn: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    where = f"Parameter {parameter.name!r} of the tool {getattr(fn, '__name__', fn)!r}"
    if parameter.kind in (parameter.VAR_POSITIONAL, parameter.POSITIONAL_ONLY):
        raise ToolError(f"{where} can't be passed by name, as a model must. Make it an ordinary parameter.")
    try:
        kind = annotation(fn, parameter.annotation)
        if not _is_input(kind):
            TypeAdapter(kind).json_schema()
    except (NameError, PydanticUserError) as error:
        raise ToolError(
            f"{where} has the type {parameter.annotation}, which has no JSON Schema. "
            "Use str, int, float, bool, a list, a dict, a Literal, an enum or a pydantic model."
        ) from error
    return kind


def _metadata(kind: Any) -> list[Any]:
    """What `Annotated` adds to a type, or to the members of a union such as `Input[str] | None`."""
    members = get_args(kind) if type(None) in get_args(kind) else ()
    return [extra for part in (kind, *members) for extra in getattr(part, "__metadata__", ())]


def _is_input(kind: Any) -> bool:
    return any(extra is FROM_THE_RUN for extra in _metadata(kind))


def _note_in(kind: Any) -> str:
    """The text in `Annotated[str, "The city"]`, unless a `Field` there has a description."""
    extras = _metadata(kind)
    if any(isinstance(extra, FieldInfo) and extra.description for extra in extras):
        return ""
    return next((extra for extra in reversed(extras) if isinstance(extra, str)), "")
