"""What a node is shown, and the few words that microcrew adds to the user's own. They are hashed into calls' keys."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from microcrew.engine.scope import Scope, Section, Upstream
from microcrew.records.attachment import Attachment
from microcrew.records.messages import Message
from microcrew.records.values import show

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


def handed_on(upstream: Upstream) -> tuple[Section, ...]:
    return tuple(section for output in upstream if output for section in output.sections)


def unmentioned(scope: Scope, mentioned: Collection[str] = ()) -> tuple[Section, ...]:
    """The user's message, and for the first nodes of a map the item, unless the node's own texts bring them in."""
    environment = scope.environment
    sections: list[Section] = []
    if "message" in environment.inputs and "message" not in mentioned:
        sections.append(("user", environment.inputs["message"]))
    if environment.mapped and not scope.plan.after and "item" not in mentioned:
        sections.append(("item", environment.inputs["item"]))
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
