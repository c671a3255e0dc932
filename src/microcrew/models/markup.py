"""The markup in which families of models write a call, each turned into the plain one: JSON in `<tool_call>`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from microcrew.records.messages import ToolSpec

_NAME = r"(?P<name>[\w.-]+)"
# A call whose arguments are one JSON object, which is left for the reader of plain calls.
_WITH_JSON = (
    rf"\[TOOL_CALLS\]\s*{_NAME}(\[CALL_ID\]\w+)?(\[ARGS\])?(?=\s*\{{)",  # Mistral
    rf"<\|tool_call_begin\|>\s*{_NAME}(:\d+)?\s*<\|tool_call_argument_begin\|>",  # Kimi
    rf"<｜tool▁call▁begin｜>(function<｜tool▁sep｜>)?{_NAME}(<｜tool▁sep｜>|\s*```json)",  # DeepSeek
)
# SmolLM3 may reuse the tag in which it was shown its tools.
_IN_TOOLS_TAG = r'<tools>(\s*\{\s*"name":\s*"[\w.-]+",\s*"arguments":.*?)(?:</tools>|\Z)'
_OPENINGS = r"\[TOOL_CALLS\]|<\|python_tag\|>|<\|tool_call\|>"
_WRAPPERS = (
    r"<\|tool_calls?_(section_)?(begin|end)\|>|<｜tool▁calls?▁(begin|end)｜>"
    r"|</?(minimax:tool_call|(｜DSML｜)?function_calls)>"
)
# A call with each argument in an element of its own: the pattern of the call, and that of an argument.
_WITH_ELEMENTS = (
    (  # Qwen
        rf"(<tool_call>\s*)?<function={_NAME}>(?P<body>\s*(<parameter=.*?)?)</function>(\s*</tool_call>)?",
        r"<parameter=([^<>]+)>\n?(.*?)\n?(?:</parameter>|(?=<parameter=)|\Z)",
    ),
    (  # GLM
        rf"<tool_call>\s*{_NAME}\s*(?P<body>(<arg_key>.*?)?)</tool_call>",
        r"<arg_key>([^<>]+)</arg_key>\s*<arg_value>(.*?)</arg_value>",
    ),
    (  # MiniMax and DeepSeek
        rf'<(｜DSML｜)?invoke name="{_NAME}">(?P<body>.*?)</(｜DSML｜)?invoke>',
        r'<(?:｜DSML｜)?parameter name="([^"]+)"[^<>]*>(.*?)</(?:｜DSML｜)?parameter>',
    ),
)
# Where any of these begins, for a stream to stop at.
BEGINNING = (
    r"<tool_call>|<function=|\[TOOL_CALLS\]|<\|(?:python_tag|tool_call)|<｜(?:tool|DSML)|<invoke name="
    r"|<minimax:tool_call>|<function_calls>|<tools>"
)


def as_plain_calls(text: str, tools: Iterable[ToolSpec]) -> str:
    properties = {tool.name: tool.parameters.get("properties", {}) for tool in tools}
    text = re.sub(_IN_TOOLS_TAG, r"<tool_call>\1</tool_call>", text, flags=re.DOTALL)
    for pattern in _WITH_JSON:
        text = re.sub(pattern, r"<function=\g<name>>", text)
    for call, argument in _WITH_ELEMENTS:

        def as_json(found: re.Match[str], argument: str = argument) -> str:
            declared = properties.get(found["name"], {})
            written = re.findall(argument, found["body"], re.DOTALL)
            arguments = {key: _typed(value, declared.get(key)) for key, value in written}
            return f"<tool_call>{json.dumps({'name': found['name'], 'arguments': arguments})}</tool_call>"

        text = re.sub(call, as_json, text, flags=re.DOTALL)
    return re.sub(_WRAPPERS, "", re.sub(_OPENINGS, "<tool_call>", text))


def _typed(text: str, schema: Any) -> Any:
    """An element holds only text, so the parameter's declared type says what it means."""
    options = [schema, *schema.get("anyOf", ())] if isinstance(schema, dict) else []
    types = str([option.get("type") for option in options if isinstance(option, dict)])
    literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text.strip())
    if "string" in types and not (literal == "null" and "null" in types):
        return text
    try:
        return json.loads(literal, strict=False)
    except (ValueError, RecursionError):
        return text
