"""What a guided model may write, as a llama.cpp grammar (GBNF).

xllamacpp's own translation of JSON Schema goes through llguidance, which never lets SmolLM2 end a free-text answer.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any

from microcrew.records.messages import ToolSpec

# Strings have no \u escapes, which a small model gets wrong; it writes the letters themselves.
_JSON = r"""
value ::= string | number | boolean | null | array | object
string ::= "\"" ([^"\\] | "\\" ["\\nrt])* "\""
integer ::= "-"? ("0" | [1-9] [0-9]{0,30})
number ::= integer ("." [0-9]{1,20})? ([eE] [-+]? [0-9]{1,3})?
boolean ::= "true" | "false"
null ::= "null"
array ::= "[" (value (", " value)*)? "]"
object ::= "{" (string ": " value (", " string ": " value)*)? "}"
"""
_TYPES = ("string", "integer", "number", "boolean", "null", "array", "object")


def grammar(tools: Sequence[ToolSpec]) -> str:
    """A line of thought, then either one of the tools with arguments of its types, or an answer."""
    calls = (f"{_literal(tool.name + ' ')} {_rule(_in_full(tool.parameters))}" for tool in tools)
    choices = " | ".join([r'"none\n" .+', *calls])
    need = r"[^\n]{1,160}" if tools else '"nothing more."'
    return rf'root ::= "Need: " {need} "\nTool: " ({choices}){_JSON}'


def _in_full(parameters: dict[str, Any]) -> dict[str, Any]:
    """Every argument is written, an unwanted one as null. Free to skip them, a small model skips those it was given."""
    rules = {
        name: rule if name in parameters.get("required", ()) else {"anyOf": [rule, {"type": "null"}]}
        for name, rule in parameters.get("properties", {}).items()
    }
    return parameters | {"type": "object"} | ({"properties": rules, "required": [*rules]} if rules else {})


def one_of(opening: str, words: Sequence[str]) -> str:
    return f"root ::= {_literal(opening)} ({' | '.join(map(_literal, words))})"


def _rule(schema: Any) -> str:
    """Names, types and enums are enforced. Finer rules are left to the tool, which reports a breach."""
    if not isinstance(schema, dict):
        return "value"
    kind = schema.get("type")
    if values := schema.get("enum"):
        return f"({' | '.join(_literal(json.dumps(value, ensure_ascii=False)) for value in values)})"
    if kind == "object" and (properties := schema.get("properties")):
        members = {
            name: f"{_literal(json.dumps(name, ensure_ascii=False) + ': ')} {_rule(rule)}"
            for name, rule in properties.items()
        }
        needed = ' ", " '.join(members.pop(name) for name in properties if name in schema.get("required", ()))
        optional = " ".join(f'(", " {member})?' for member in members.values())
        return (
            f'"{{" {needed} {optional} "}}"' if needed else f'"{{" (({" | ".join(members.values())}) {optional})? "}}"'
        )
    if kind == "object" and schema.get("properties") == {} and not schema.get("additionalProperties"):
        return '"{}"'
    if kind == "array":
        item = _rule(schema.get("items"))
        return f'"[" ({item} (", " {item})*)? "]"'
    if options := schema.get("anyOf"):
        return f"({' | '.join(map(_rule, options))})"
    return str(kind) if kind in _TYPES else "value"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
