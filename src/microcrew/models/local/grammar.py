"""What a guided model may write, as grammars for llama.cpp.

A typed answer goes through llguidance, which knows all of JSON Schema. Whatever may end in free text is GBNF, since
llguidance never lets SmolLM2 end that.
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
_NULL = {"type": "null"}
_NOT_NULL = r'[^ \n] | " "+ ([^n \n] | "n" [^u\n] | "nu" [^l\n])'
# After a result it says what it has, as in the lesson. If it names the tool instead, it goes on to call that again.
_TAKING_STOCK = r'([^.\n] | "." [^ \n]){1,160} ". " ("I have" | "That") [^\n]{1,120}'
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": ", "lenient": True}


def for_tools(tools: Sequence[ToolSpec], paragraphs: int, after_result: bool) -> str:
    """What it needs, then either one of the tools with arguments of its types, or an answer."""
    choices = " | ".join([r'"none\n" .+', *map(_call, tools)])
    need = _TAKING_STOCK if after_result else r"[^\n]{1,240}"
    if not tools:
        need = '"nothing more."'
    return rf'root ::= {_thinking(paragraphs)} "Need: " {need} "\nTool: " ({choices}){_JSON}'


def for_same_or_question(written: str, lacking: Sequence[str]) -> str:
    """A turn as it was written, or else one of the `lacking` ones and a question.

    The model is tilted towards null here, and would fill its question with that word if it could.
    """
    questions = [rf'{_literal(turn)} "\nAsk: " [^n \n] ({_NOT_NULL})*' for turn in lacking]
    return f"root ::= {' | '.join([_literal(written), *questions])}"


def for_another_tool(need: str, tools: Sequence[ToolSpec]) -> str:
    """After the words that say what it lacks: a full stop, or the tool that gives that, and its call."""
    calls = [_literal(f", but {tool.name} gives it.\nTool: ") + " " + _call(tool) for tool in tools]
    return f'root ::= "Need: " {_literal(need)} ("." | {" | ".join(calls)}){_JSON}'


def for_text(paragraphs: int) -> str:
    return f"root ::= {_thinking(paragraphs)} .+"


def for_type(schema: dict[str, Any], paragraphs: int, thought: bool) -> str:
    """A value that fits the schema: after some paragraphs of thinking, or one line of thought, or at once."""
    words = schema.get("enum", [])
    if words and all(isinstance(word, str) for word in words):
        value = f"({' | '.join(map(_literal, words))})"
    else:
        value = "%json " + json.dumps(schema | {"x-guidance": _ONE_LINE})
    opening = r'"Thought: " /[^\n]{1,400}/ /\n\n?/ "Answer: "' if thought else _thinking(paragraphs, "/")
    return f"%llguidance {{}}\nstart: {opening} {value}"


def _thinking(paragraphs: int, slash: str = "") -> str:
    """SmolLM3's own way to think. Unless its first word is given, it closes the block at once."""
    if not paragraphs:
        return ""
    return rf'"<think>\nOkay," {slash}([^<\n]([^<\n]|[<][^/\n])*[\n][\n]?){{1,{paragraphs}}}{slash} "</think>\n"'


def _call(tool: ToolSpec) -> str:
    """Every argument is written, since a small model that is free to skip them skips those that it was given.

    An unwanted one is null. So is a required one that it lacks, and it must then go on with a question.
    """
    required = tool.parameters.get("required", ())
    rules = tool.parameters.get("properties", {})
    nullable = {name: {"anyOf": [rule, _NULL]} for name, rule in rules.items()}
    whole = {name: rule if name in required else nullable[name] for name, rule in rules.items()}
    forms = [_arguments(tool, whole)]
    for lacking in (name for name in rules if name in required):
        forms.append(_arguments(tool, nullable | {lacking: _NULL}) + r' "\nAsk: " [^\n]+')
    return f"{_literal(tool.name + ' ')} ({' | '.join(forms)})"


def _arguments(tool: ToolSpec, rules: dict[str, Any]) -> str:
    all_written = {"properties": rules, "required": [*rules]} if rules else {}
    return _rule(tool.parameters | {"type": "object"} | all_written)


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
