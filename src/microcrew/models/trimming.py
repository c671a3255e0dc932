"""Making a request fit, by cutting the tool results in it. The user's own words are never cut."""

from __future__ import annotations

import re
from dataclasses import replace

from microcrew.records.calls import Path
from microcrew.records.codec import clip
from microcrew.records.messages import Message, ModelRequest

SHORTEST = 200  # characters that are left of a result


def size(call: ModelRequest) -> int:
    """About how many bytes of a request are its prompt."""
    return sum(map(_size, call.messages)) + len(repr(call.tools))


def _size(message: Message) -> int:
    return len(message.content.encode(errors="replace")) + sum(len(repr(c.arguments)) for c in message.tool_calls)


class Cuts:
    """What one model was found to have no room for. A result stays cut, so that later turns fit at once."""

    def __init__(self) -> None:
        self._kept: dict[tuple[Path, str], int] = {}

    def apply(self, call: ModelRequest) -> ModelRequest:
        if not (self._kept and any(self._length(call, m) < len(m.content) for m in call.messages)):
            return call
        # Signed reasoning is bound to the conversation before it, and is refused once that has changed.
        messages = (replace(m, content=clip(m.content, self._length(call, m)), opaque=None) for m in call.messages)
        return replace(call, messages=tuple(messages))

    def cut(self, call: ModelRequest, words: str, cap: int | None, attempt: int) -> int:
        """Cut results, oldest first, by what the service's words call for. Gives the number of characters cut."""
        numbers = sorted(int(n.replace(",", "")) for n in re.findall(r"(?<![\w./`-])\d[\d,]+\d(?![\w`-])", words)[:2])
        if len(numbers) == 2 and (cap or 0) >= numbers[0]:
            return 0
        share = 0.9 * numbers[0] / numbers[1] if len(numbers) == 2 and numbers[0] else 0.6
        wanted = left = int(size(self.apply(call)) * (1 - share**attempt))
        for message in call.messages:
            length = self._length(call, message)
            if message.role == "tool" and left > 0 and length > 2 * SHORTEST:
                kept = self._kept[call.path, message.tool_call_id] = max(SHORTEST, length - max(left, SHORTEST))
                left -= length - kept
        return wanted - left

    def _length(self, call: ModelRequest, message: Message) -> int:
        return self._kept.get((call.path, message.tool_call_id), len(message.content))


def largest_part(call: ModelRequest, cap: int | None) -> str:
    """What to shrink, for an error's message."""
    names = {"system": "the backstory", "user": "the task with its context", "assistant": "an earlier reply"}
    parts = [(_size(m) // 4, names.get(m.role, f"the result of {m.name}")) for m in call.messages]
    parts += [(len(repr(call.tools)) // 4, "the tools' descriptions"), (cap or 0, "max_tokens")]
    tokens, name = max(parts)
    return f"Of about {sum(count for count, _ in parts):,} tokens, the largest part is {name} (about {tokens:,})."
