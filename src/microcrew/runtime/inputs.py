"""How a run begins: its inputs, and the earlier turns of its session."""

from __future__ import annotations

from dataclasses import field, replace
from typing import Any

from microcrew.records.errors import GraphError
from microcrew.records.messages import Message
from microcrew.records.record import Record, record
from microcrew.records.values import Codec, NotAValue, clip, jsonable

KEY_FORMAT = 3
MAX_CHARACTERS = 8_000  # of a session's turns: about 2,000 tokens, a quarter of Groq's free minute


@record
class RunInputs(Record):
    """Kept with a run, so that it resumes as it began even if its session has moved on."""

    inputs: dict[str, Any] = field(default_factory=dict)
    session: str | None = None
    turns: tuple[Message, ...] = ()
    key_format: int = KEY_FORMAT  # The oldest that the run's journal may hold.
    salt: str = ""  # Makes the run's call ids differ from those of every other run.
    deps: tuple[str, ...] = ()  # The names of those that it was given.
    reruns: dict[str, str] = field(default_factory=dict)  # By node, what the latest `rerun=` added to its keys.
    rerunning: tuple[str, ...] = ()  # What `rerun=` named in the latest attempt.

    def as_json(self) -> Any:
        inputs = {}
        for name, value in self.inputs.items():
            try:
                inputs[name] = Codec().encode(value)
            except NotAValue as error:
                raise GraphError(
                    f"The input {name!r} can't be stored as JSON ({error}). Pass plain data, a dataclass or a "
                    "pydantic model. A connection or a client goes in deps=."
                ) from error
        return jsonable(replace(self, inputs={})) | {"inputs": inputs}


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
