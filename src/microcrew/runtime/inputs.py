"""How a run begins: its inputs, and the earlier turns of its session."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Any

from microcrew.records.codec import adapter, clip, jsonable, with_attachments
from microcrew.records.errors import GraphError
from microcrew.records.messages import Message
from microcrew.records.record import Record, record
from microcrew.runtime.keys import KEY_FORMAT

MAX_CHARACTERS = 8_000  # of a session's turns: about 2,000 tokens, a quarter of Groq's free minute


@record
class RunInputs(Record):
    """Kept with a run, so that it resumes as it began even if its session has moved on."""

    inputs: dict[str, Any] = field(default_factory=dict)
    session: str | None = None
    turns: tuple[Message, ...] = ()
    key_format: int = KEY_FORMAT  # the oldest that the run's journal may hold

    def as_json(self) -> Any:
        from pydantic_core import to_jsonable_python

        def refuse(value: Any) -> None:
            if not hasattr(value, "as_json"):
                raise ValueError(f"a {type(value).__name__} has no JSON form")

        for name, value in self.inputs.items():
            try:
                to_jsonable_python(value, fallback=refuse)
            except ValueError as error:
                raise GraphError(f"The input {name!r} can't be stored as JSON ({error}). Pass plain data.") from error
        return jsonable(vars(self))

    @classmethod
    def from_json(cls, stored: Any) -> RunInputs:
        loaded = adapter(cls).validate_python({"key_format": 1, **stored})
        return replace(loaded, inputs=with_attachments(loaded.inputs))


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
