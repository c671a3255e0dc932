"""Reading the fields of a reply: its text, its reasoning, and a call's name and arguments."""

from __future__ import annotations

import json
import re
from typing import Any

from microcrew.records.messages import ToolCall
from microcrew.records.values import clip, valid_unicode

DECODER = json.JSONDecoder(strict=False)  # models put raw line breaks inside strings
# How models open and close the reasoning that they leave in their text.
THINKING = {"<think>": "</think>", "[THINK]": "[/THINK]", "◁think▷": "◁/think▷", "<seed:think>": "</seed:think>"}

# gpt-oss writes in channels. A server that does not parse them passes on their markup, or only the words in it.
_CHANNELS = re.compile(r"\s*(<\|start\|>assistant)?\s*(to=\S+?\s*)?<\|channel\|>")
_IN_CHANNEL = re.compile(r"(.{0,300}?)<\|message\|>(.*?)(?:<\|(?:end|call|return)\|>|(?=<\|start\|>)|\Z)", re.DOTALL)
_BARE_CHANNELS = re.compile(r"analysis(?=[A-Z])(.*)assistantfinal(.*)", re.DOTALL)


def text_of(content: Any) -> str:
    """The text in a content field, whether that is a string, typed parts or null."""
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict):
        return text_of(content.get("text")) if content.get("type", "text") in ("text", "output_text") else ""
    return "" if content is None else valid_unicode(str(content))


def tool_call(name: Any, arguments: Any, id: Any = "", opaque: Any = None) -> ToolCall:
    """A call whose arguments came as an object, as JSON encoded once or twice, or not at all."""
    name = text_of(name).partition("<|")[0].strip().removeprefix("functions.")  # gpt-oss leaks its markup here
    value = arguments
    try:
        while isinstance(value, str) and value.strip():
            value = DECODER.decode(value)
        if value and not isinstance(value, dict | str):
            raise ValueError("it is another kind of value")
        value = json.loads(valid_unicode(json.dumps(value, ensure_ascii=False))) if isinstance(value, dict) else {}
    except (ValueError, RecursionError) as error:
        written = valid_unicode(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        problem = f"The arguments are not a JSON object ({error}): {clip(written, 200)}"
        return ToolCall(name, {}, text_of(id), problem, opaque, written)
    return ToolCall(name, value, text_of(id), opaque=opaque)


def thinking_tags(own_tag: str = "") -> dict[str, str]:
    return THINKING | {f"<{own_tag}>": f"</{own_tag}>"} if own_tag else THINKING


def split_reasoning(text: str, own_tag: str = "") -> tuple[str, str]:
    """Reasoning, and the rest. A tag that the answer only mentions stays where it is."""
    for opening, closing in thinking_tags(own_tag).items():
        thoughts = []
        while text.lstrip().startswith(opening):
            thought, _, text = text.lstrip().removeprefix(opening).partition(closing)
            thoughts.append(thought)
        if thoughts:
            return "".join(thoughts).strip(), text
    # Some chat templates write the opening tag themselves. A mention has quotes, or a sentence, around it.
    before, tag, after = text.partition("</think>")
    if not tag or "<think>" in before:
        return "", text
    quoted = before.endswith(("`", '"', "'")) or before.count("```") % 2 or before.startswith(('{"', '["'))
    in_sentence = before.endswith(" ") and (after[:1] in " .,;:)" or re.match(r"\n[a-z]", after))
    return ("", text) if quoted or in_sentence else (before.strip(), after)


def split_channels(text: str) -> tuple[str, str, tuple[ToolCall, ...]] | None:
    """The reasoning, the answer and the calls of a text that is written in channels."""
    if bare := _BARE_CHANNELS.fullmatch(text):
        return bare[1], bare[2], ()
    if not _CHANNELS.match(text):
        return None
    thoughts: list[str] = []
    answer = ""
    for header, body in _IN_CHANNEL.findall(text):
        if recipient := re.search(r"to=([\w.-]+)", header):
            return "\n".join(thoughts), "", (tool_call(recipient[1], body),)  # what follows a call is invented
        if re.search(r"<\|channel\|>\s*final", header):
            answer = body
        else:
            thoughts.append(body)
    return "\n".join(thoughts), answer, ()
