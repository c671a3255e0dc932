"""JSON Schemas from Python types, and reading what a model wrote as those types: arguments and typed outputs."""

from __future__ import annotations

import inspect
import json
import re
import typing
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Annotated, Any, Literal, get_args

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema, SkipJsonSchema

from microcrew._messages import FromTheRun
from microcrew._values import is_secret, problems
from microcrew.errors import GraphError, ToolError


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


# Reading what a model sent as the arguments that a function declares.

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
    return any(isinstance(extra, FromTheRun) for extra in _metadata(kind))


def _note_in(kind: Any) -> str:
    """The text in `Annotated[str, "The city"]`, unless a `Field` there has a description."""
    extras = _metadata(kind)
    if any(isinstance(extra, FieldInfo) and extra.description for extra in extras):
        return ""
    return next((extra for extra in reversed(extras) if isinstance(extra, str)), "")


# Typed outputs: asking for one, and reading a reply as one.

# A code fence. JSON strings are passed over whole, in it and outside it, since one may hold a fence of its own.
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_FENCE = re.compile(rf"{_STRING}|(?:^|\s)```(?:\w*\n|json)?\s*((?>{_STRING}|.)*?)\s*```(?:\s|$)", re.DOTALL)


class OutputType:
    """An agent's or a person's `output=`."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        try:
            self.adapter: TypeAdapter[Any] = TypeAdapter(kind)
            self.schema = json_schema(self.adapter)
        except PydanticUserError as error:
            raise GraphError(
                f"output={kind!r} has no JSON Schema. Use a pydantic model, a Literal, or a type such as list[str]."
            ) from error
        validators = validators_in(self.adapter)
        if name := async_validator(validators):
            raise GraphError(f"The validator {name} of output= is async, which pydantic can't await. Use check=.")
        self.may_block = bool(validators)
        self.words = [word for word in self.schema.get("enum", [self.schema.get("const")]) if isinstance(word, str)]
        if self.words:
            self.form = f"Answer with exactly one of: {', '.join(self.words)}"
        else:
            self.form = f"Answer with only JSON that fits this schema: {json.dumps(self.schema, ensure_ascii=False)}"

    def read(self, text: str) -> Any:
        """The value in an answer, or a `ValueError` that says what is wrong."""
        errors = []
        for candidate in self._candidates(text):
            try:
                return self._validate(candidate)
            except ValidationError as error:
                errors.append(error)
        telling = next((error for error in errors if error.errors()[0]["type"] != "json_invalid"), errors[-1])
        raise ValueError(f"Your answer is invalid. {problems(telling)}. {self.form}")

    def _validate(self, text: str) -> Any:
        """A type whose fields have defaults takes any object, so one under the wrong keys would pass as empty."""
        value = self.adapter.validate_json(text)
        sent = json.loads(text)
        unwrapped = _unwrapped(sent, self.schema)
        if unwrapped != sent:
            return self.adapter.validate_json(json.dumps(unwrapped))
        if isinstance(sent, dict) and sent and _has_no_known_key(sent, self.schema) and self._is_default(value):
            raise ValueError(f"Your answer is invalid. It has none of the keys that were asked for. {self.form}")
        return value

    def _is_default(self, value: Any) -> bool:
        try:
            return bool(value == self.adapter.validate_json("{}"))
        except ValidationError:
            return False

    def _candidates(self, text: str) -> Iterator[str]:
        """The JSON that a reply may have meant, most likely first."""
        yield text
        if fenced := [inside for inside in _FENCE.findall(text) if inside]:
            text = fenced[-1]
            yield text
        if start := re.search(r"[{\[]", text):
            with suppress(ValueError, RecursionError):
                end = json.JSONDecoder().raw_decode(text, start.start())[1]
                if not re.search(r"[{\[]", text[end:]):  # with two values in it, picking one would be a guess
                    yield text[start.start() : end]
        if self.schema.get("type") not in ("object", "array"):
            bare = text.strip(" .!*`'\"\n").lower()
            yield json.dumps(text)
            yield from (json.dumps(word) for word in self.words if word.lower() == bare)


def _fields(schema: dict[str, Any]) -> dict[str, Any]:
    """The properties of an object, or of all the objects of a union. None if it takes any key."""
    options = [schema, *schema.get("anyOf", ()), *schema.get("oneOf", ())]
    if any(option.get("additionalProperties") for option in options):
        return {}
    return {name: rule for option in options for name, rule in option.get("properties", {}).items()}


def _has_no_known_key(sent: dict[str, Any], schema: dict[str, Any]) -> bool:
    fields = _fields(schema)
    return bool(fields) and not sent.keys() & fields.keys()


def _unwrapped(sent: Any, schema: Any) -> Any:
    """The value without the outer keys that a model put around its objects, such as the class's name."""
    if not isinstance(schema, dict):
        return sent
    if isinstance(sent, list):
        return [_unwrapped(item, schema.get("items")) for item in sent]
    fields = _fields(schema)
    if not (isinstance(sent, dict) and fields):
        return sent
    known = sent.keys() & fields.keys()
    inner = [_unwrapped(value, schema) for key, value in sent.items() if key not in known and isinstance(value, dict)]
    # A model that copies the schema writes `title` and `type` beside `properties`, and those may be fields too.
    least = 1 if "properties" in sent else len(known) + 1
    fuller = [value for value in inner if len(value.keys() & fields.keys()) >= least]
    if len(fuller) == 1:
        return fuller[0]
    return {key: _unwrapped(value, fields.get(key)) for key, value in sent.items()}
