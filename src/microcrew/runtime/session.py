"""How a run opens: its inputs, and the earlier turns of its session."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from microcrew.records.codec import clip
from microcrew.records.messages import Message

MAX_TURNS = 20
MAX_TURNS_IN_MEMORY = 10_000  # of all the sessions of a crew that has no store
MAX_CHARACTERS = 8_000  # about 2,000 tokens, a quarter of Groq's free minute


@dataclass(frozen=True)
class Opening:
    """Kept with a run, so that it resumes as it began even if its session has moved on."""

    inputs: dict[str, Any] = field(default_factory=dict)
    session: str | None = None
    turns: tuple[Message, ...] = ()


def shortened(text: str) -> str:
    """One side of a turn, short enough that the latest turn always fits."""
    return clip(text, MAX_CHARACTERS // 2 - 50)


def as_messages(turns: list[tuple[str, str]]) -> tuple[Message, ...]:
    """The latest turns that fit, oldest first."""
    messages: tuple[Message, ...] = ()
    room = MAX_CHARACTERS
    for said, answer in reversed(turns):
        room -= len(said) + len(answer)
        if room < 0:
            break
        messages = (Message("user", said), Message("assistant", answer), *messages)
    return messages
