"""The few words that microcrew adds to the user's own, and the filling in of inputs."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from microcrew.engine.scope import Section
from microcrew.records.codec import as_text

EMPTY = "Your reply was empty."
NO_TOOLS = "There are no tools to call now."
AGAIN = "Please reply again."
REPEATED = "You already made this call and got this result. Use it, or do something else."
FINAL = "Make no more tool calls. Give your final answer now, from what you have."

_PLACEHOLDER = re.compile(r"\{\{([^\W\d]\w*)\}\}|\{([^\W\d]\w*)\}")


def placeholders(text: str) -> list[str]:
    """The inputs that a text asks for."""
    return [name for _, name in _PLACEHOLDER.findall(text) if name]


def fill(text: str, inputs: Mapping[str, Any]) -> str:
    """Replace each `{name}`, in one pass, so that braces within a value stay as they are."""

    def value(found: re.Match[str]) -> str:
        return f"{{{found[1]}}}" if found[1] else as_text(inputs.get(found[2], found[0]))

    return _PLACEHOLDER.sub(value, text) if inputs else text


def context(sections: Iterable[Section]) -> str:
    """Each value under its sender's name, verbatim, in a tag that no value closes."""
    texts = [(json.dumps(sender, ensure_ascii=False) if sender else "", as_text(value)) for sender, value in sections]
    taken = {tag for sender, text in texts for tag in re.findall(r"</?\s*(context\d*)", (sender + text).lower())}
    tag = next(tag for n in range(len(taken) + 1) if (tag := f"context{n or ''}") not in taken)
    return "\n".join(f"<{tag}{sender and f' from={sender}'}>\n{text}\n</{tag}>" for sender, text in texts)


def unwrapped(answer: str) -> str:
    """An answer without the context tag that a small model copies around it."""
    found = re.fullmatch(r"<(context\d*)(?: from=[^\n]*)?>\n(.*)\n</\1>", answer, re.DOTALL)
    return found[2] if found and f"</{found[1]}>" not in found[2] else answer


def task(description: str, expected: str, shown: str, form: str) -> str:
    """The user message. The task comes after the context, where a small model has not yet lost sight of it."""
    return "\n\n".join(filter(None, (shown, description, expected and f"Expected output: {expected}", form)))
