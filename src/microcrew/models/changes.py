"""The ways in which a request can be changed for a service that refuses it.

A refusal's words suggest a change. It is made only if it alters the request, and remembered only if it helped.
A provider's row lists the changes that it is known to need from the start.
"""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, eq=False)
class Change:
    """`words` follow "Going on". `sign` is searched for in the refusal. `scope` is what the lesson holds for."""

    words: str
    sign: str
    scope: Literal["model", "schema", "reasoning", "temperature", "messages"] = "model"


def _refused(part: str) -> str:
    words = "unsupported|not support|n't support|deprecated|unknown|unrecognized|unexpected|not (permitted|allowed)"
    return rf"^(?=.*({words})).*\b({part})"


_SCHEMA = r"response.format|json.schema|structured output|(output_config|text)\.format|output_config(?!\.)"
_SCHEMA += r"|invalid (schema|format)(?! for (tool|function))"
_EFFORT = r"effort|reasoning(?![_ ](content|details))|\bthink(ing)?\b(?!\W+block)"

UNSIGNED = Change(
    "without the earlier reasoning, which is bound to a conversation that has changed",
    r"(invalid|corrupted)\W+(thought )?signature|invalid.encrypted.content|encrypted content.*could not be"
    r"|thinking.*cannot be modified|without its required following item",
    "messages",
)
BLANK_REASONING = Change(
    "with reasoning_content in every turn",
    r"^(?=.*(missing|passed back|required)).*reasoning_content",
)
NO_ECHO = Change(
    "without sending the model's reasoning back",
    r"reasoning_(?!effort)\w+|thinking_blocks|provider_specific_fields|" + _refused("extra_content|thought_signature"),
)
NO_INCLUDE = Change("without encrypted reasoning", r"encrypted.content|" + _refused(r"include\b"))
LOW_EFFORT = Change('with reasoning="low", the least that this model takes', _EFFORT, "reasoning")
NO_EFFORT = Change("without the reasoning setting", _EFFORT, "reasoning")
NO_EMPTY_REQUIRED = Change("without empty lists of required arguments", r"'required' present but")
EMPTY_REQUIRED = Change(
    "with empty lists of required arguments",
    r"^(?=.*(schema|parameters)).*(required\W+ (is|must)|missing\W+required|\.required|null is not of type \W?array)",
)
NOT_STRICT = Change("with a schema that is not strict", rf"{_SCHEMA}|\bstrict\b", "schema")
NO_SCHEMA = Change("without response_format, so the schema is in the prompt alone", _SCHEMA, "schema")
NO_STREAM_OPTIONS = Change("without stream_options", "stream_options|include_usage")
NO_CACHING = Change("without cache_control", "cache_control")
COMPLETION_TOKENS = Change("without max_tokens, and with max_completion_tokens", _refused("max_completion_tokens"))
NO_TEMPERATURE = Change("without temperature", r"\btemperature", "temperature")
NO_STOP = Change("without stop", _refused(r"stop\b"))
NO_SYSTEM = Change(
    "with the backstory in the user's message",
    r"(developer|system) instructions? (is |are )?not enabled|only user and assistant roles|" + _refused(r"system\b"),
)
SHORT_IDS = Change("with call ids of nine letters and digits", r"call.?id\b.*(must|too long|invalid|pattern)|\]\.id\b")
NULL_CONTENT = Change(
    "with null in place of an empty text",
    r"^(?=.*\b(content|text)\b).*(empty|blank|too.short|at least 1 char)",
)
NAMED_RESULTS = Change("with the tool's name on each result", r"\bname\b.*(cannot be empty|required|missing)")
CALLS_AS_TEXT = Change(
    "with the earlier tool calls told as text",
    r"tool.choice is none|toolconfig field must be defined|without .?tools|tools.? (must|param)",
)

_CHANGES = [value for value in list(globals().values()) if isinstance(value, Change)]  # tried in the order above


def suggested_by(refusal: str) -> list[Change]:
    return [change for change in _CHANGES if re.search(change.sign, refusal)]
