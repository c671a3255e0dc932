"""Typed outputs: asking for one, and reading a reply as one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from microcrew.engine.scope import Scope
from microcrew.records.errors import GraphError
from microcrew.records.values import problems
from microcrew.tools.schema import async_validator, json_schema, validators_in


class Typed:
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
        self._may_block = bool(validators)
        self.words = [word for word in self.schema.get("enum", [self.schema.get("const")]) if isinstance(word, str)]
        if self.words:
            self.form = f"Answer with exactly one of: {', '.join(self.words)}"
        else:
            self.form = f"Answer with only JSON that fits this schema: {json.dumps(self.schema, ensure_ascii=False)}"

    async def read(self, scope: Scope, text: str) -> Any:
        """The value in an answer, or a `ValueError` that says what is wrong."""
        return await scope.world.compute(lambda: self._read(text)) if self._may_block else self._read(text)

    def _read(self, text: str) -> Any:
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
        if fenced := re.findall(r"(?:^|\s)```(?:\w*\n|json)?\s*(.*?)\s*```(?:\s|$)", text, re.DOTALL):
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
