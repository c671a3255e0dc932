"""A JSON Schema in the strict form, which is the only one that some services enforce."""

from __future__ import annotations

from typing import Any

from microcrew.models import changes
from microcrew.models.formats import Prompt

_NO_STRICT_FORM = {"patternProperties", "propertyNames", "prefixItems", "allOf", "not", "if"}


class _OpenEnded(Exception):
    """Closing this part would forbid answers that the schema allows."""


def enforced_schema(prompt: Prompt) -> dict[str, Any]:
    """The fields that ask OpenAI's formats for a typed answer: strictly, wherever that can be said."""
    if prompt.provider.strict_schemas and changes.NOT_STRICT not in prompt.changes:
        try:
            return {"name": "answer", "schema": _closed(prompt.schema), "strict": True}
        except _OpenEnded:
            pass
    return {"name": "answer", "schema": prompt.schema}


def _closed(schema: Any) -> dict[str, Any]:
    """Every object lists all its fields as required, and allows no others."""
    if not isinstance(schema, dict) or schema.keys() & _NO_STRICT_FORM:
        raise _OpenEnded
    if not schema.keys() & {"type", "anyOf", "oneOf", "enum", "const", "$ref"}:
        raise _OpenEnded
    closed = {key: value for key, value in schema.items() if key not in ("default", "discriminator", "oneOf")}
    if "anyOf" in schema or "oneOf" in schema:
        closed["anyOf"] = [_closed(option) for option in schema.get("anyOf") or schema["oneOf"]]
    for key in schema.keys() & {"properties", "$defs"}:
        closed[key] = {name: _closed(inner) for name, inner in schema[key].items()}
    if schema.get("type") == "array":
        closed["items"] = _closed(schema.get("items"))
    if schema.get("type") == "object":
        if not schema.get("properties") or schema.get("additionalProperties", False) is not False:
            raise _OpenEnded
        closed |= {"required": list(schema["properties"]), "additionalProperties": False}
    return closed
