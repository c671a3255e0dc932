"""What a node is shown, and the few words that microcrew adds to the user's own. They are hashed into calls' keys."""

from __future__ import annotations

import dataclasses
import functools
import json
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from microcrew._attachments import Attachment
from microcrew._core.graph import LATER
from microcrew._messages import Message, Task
from microcrew._values import clip, is_missing, show, valid_unicode
from microcrew.errors import GraphError

if TYPE_CHECKING:
    from microcrew._core.scheduler import Scope, Section, Upstream

MAX_RESULT = 16_000  # The characters of a tool's result that a model is shown at once.

EMPTY = "Your reply was empty."
NO_TOOLS = "There are no tools to call now."
AGAIN = "Please reply again."
REPEATED = "You already made this call and got this result. Use it, or do something else."
FINAL = "Make no more tool calls. Give your final answer now, from what you have."
REJECTED = "Your answer was not accepted."

Shown = tuple[str, str]  # a section, with its value as text


@dataclass(frozen=True)
class ItemOutputs:
    """A map's output in a section. In a loop's later rounds, each of the map's items picks its own from it."""

    map: tuple[str, ...]  # the names that lead to the map
    by_item: dict[str, Any]  # by the item's key, in the items' order


@functools.lru_cache(maxsize=64)
def system_message(text: str) -> Message:
    """The items of a map share one, so that it is kept and encoded once."""
    return Message("system", text)


def task_message(task: Task, attachments: Iterable[Attachment]) -> Message:
    """The task comes after the context, where a small model has not yet lost sight of it."""
    return Message("user", paragraphs(valid_unicode(context(task.context)), task.text), attachments=tuple(attachments))


def handed_on(upstream: Upstream) -> tuple[Section, ...]:
    return tuple(section for output in upstream if output for section in output.sections)


def unmentioned(scope: Scope, mentioned: Collection[str] = ()) -> tuple[Section, ...]:
    """The user's message, and for the first nodes of a map the item, unless the node's own texts bring them in."""
    group = scope.group
    sections: list[Section] = []
    if "message" in group.inputs and "message" not in mentioned:
        sections.append(("user", group.inputs["message"]))
    if group.mapped and not scope.plan.after and "item" not in mentioned:
        sections.append(("item", group.inputs["item"]))
    return tuple(sections)


def as_shown(sections: Iterable[Section], attachments: list[Attachment]) -> tuple[Shown, ...]:
    def unpacked(value: Any) -> Any:
        return list(value.by_item.values()) if isinstance(value, ItemOutputs) else value

    return tuple((sender, show(unpacked(value), attachments)) for sender, value in sections)


def context(shown: Collection[Shown]) -> str:
    """Each text under its sender's name, verbatim, in a tag that no text closes."""
    tag = _tag_for(shown)
    blocks = []
    for sender, text in shown:
        source = f" from={json.dumps(sender, ensure_ascii=False)}" if sender else ""
        blocks.append(f"<{tag}{source}>\n{text}\n</{tag}>")
    return "\n".join(blocks)


def _tag_for(shown: Collection[Shown]) -> str:
    taken = {tag for sender, text in shown for tag in re.findall(r"</?\s*(context\d*)", (sender + text).lower())}
    tag, number = "context", 0
    while tag in taken:
        number += 1
        tag = f"context{number}"
    return tag


def without_copied_tag(answer: str, shown: Collection[Shown], task: str) -> str:
    """A small model may copy our context tag around its answer. A tag that is not ours, or was asked for, stays."""
    found = re.fullmatch(r"<(context\d*)( from=[^\n]*)?>\n(.*)\n</\1>", answer, re.DOTALL)
    if not found:
        return answer
    tag, source, inside = found.groups()
    ours = tag == _tag_for(shown) and (source or any(not sender for sender, _ in shown))
    return inside if ours and f"</{tag}>" not in inside and f"<{tag}" not in task else answer


def paragraphs(*texts: str) -> str:
    return "\n\n".join(text for text in texts if text)


# `{name}` and `{name.field}` in a node's texts.

_NAME = r"[^\W\d]\w*(?:\.[^{}]+)?"  # A field may be any column of a table, such as `item.Amount (EUR)`.
_PLACEHOLDER = re.compile(rf"\{{\{{({_NAME})\}}\}}|\{{({_NAME})\}}")


def placeholders_in(text: str) -> list[str]:
    """The placeholders in a text, without their braces."""
    return [name for _, name in _PLACEHOLDER.findall(text) if name] if "{" in text else []


def input_of(placeholder: str) -> str:
    return placeholder.partition(".")[0]


def check_placeholders(node: str, placeholders: list[str], inputs: Mapping[str, Any]) -> None:
    """Raise a `GraphError` for one that can't be filled. With no inputs at all, texts are sent as they are."""
    if all(value is LATER for value in inputs.values()):
        return
    for placeholder in placeholders:
        value = inputs.get(input_of(placeholder), LATER)
        if "." not in placeholder and placeholder not in inputs:
            raise GraphError(
                f"{node!r} mentions {{{placeholder}}}, which is not an input ({', '.join(map(str, inputs))}). "
                f"Pass it to run(), or write {{{{{placeholder}}}}} to mean the text itself."
            )
        if value is not LATER:
            try:
                show(value_at(placeholder, inputs), [])
            except GraphError as error:
                raise GraphError(f"{node!r} mentions {{{placeholder}}}. {error}") from None


def fill_placeholders(text: str, inputs: Mapping[str, Any], attachments: list[Attachment]) -> str:
    """Replace each placeholder, in one pass, so that braces within a value stay as they are."""

    def value(found: re.Match[str]) -> str:
        escaped, placeholder = found.groups()
        if escaped and ("." not in escaped or input_of(escaped) in inputs):
            return f"{{{escaped}}}"
        if placeholder and input_of(placeholder) in inputs:
            filled = value_at(placeholder, inputs)
            return "" if is_missing(filled) else show(filled, attachments)
        return found[0]

    return _PLACEHOLDER.sub(value, text) if inputs and "{" in text else text


def value_at(placeholder: str, inputs: Mapping[str, Any]) -> Any:
    reached, *steps = placeholder.split(".")
    value = inputs[reached]
    while steps:
        has_keys = hasattr(type(value), "keys") and hasattr(type(value), "__getitem__")
        names = value.keys() if has_keys else _fields(value)
        public = {str(name): name for name in names if has_keys or not name.startswith("_")}
        joined = (".".join(steps[:length]) for length in range(len(steps), 0, -1))  # A column's name may hold a dot.
        step = next((name for name in joined if name in public), steps[0])
        del steps[: step.count(".") + 1]
        if step not in public:
            there = clip(", ".join(public), 300) or f"none, since it is a {type(value).__name__}"
            raise GraphError(f"{{{reached}}} has no key or field {step!r}. It has: {there}.")
        value = value[public[step]] if has_keys else getattr(value, step)
        reached += f".{step}"
    return value


def _fields(value: Any) -> list[str]:
    """The attributes that hold data: never a method."""
    kind = type(value)
    names = [*getattr(value, "__dict__", ()), *getattr(kind, "_fields", ()), *getattr(kind, "__slots__", ())]
    names += getattr(value, "model_extra", None) or ()
    names += [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
    data = [name for name in dict.fromkeys(names) if not callable(getattr(value, name, None))]
    properties = [name for name, one in vars(kind).items() if isinstance(one, property | functools.cached_property)]
    return data + properties
