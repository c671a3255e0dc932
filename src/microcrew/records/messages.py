"""A conversation with a model, in terms that belong to no provider."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class Usage:
    """What was spent. A count that a service did not report is `None`, and so is any sum that includes it."""

    input_tokens: int | None = 0
    output_tokens: int | None = 0
    requests: int = 0

    @property
    def total_tokens(self) -> int | None:
        return _sum(self.input_tokens, self.output_tokens)

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            _sum(self.input_tokens, other.input_tokens),
            _sum(self.output_tokens, other.output_tokens),
            self.requests + other.requests,
        )


def _sum(a: int | None, b: int | None) -> int | None:
    return None if a is None or b is None else a + b


@dataclass(frozen=True)
class ToolSpec:
    """What a model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, Any]


@dataclass(frozen=True)
class ToolCall:
    """A model's wish to use a tool."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str = ""  # why the arguments could not be read; they are then empty
    opaque: Any = None  # what the service wants back with this call


@dataclass(frozen=True)
class Message:
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # on a tool's result: the call that it answers
    name: str = ""  # on a tool's result: the tool
    reasoning: str = ""  # for the trace; never part of an output
    opaque: Any = None  # what the service wants back with this message
    issuer: str = ""  # the only model that may be sent the opaque fields


@dataclass(frozen=True)
class Reply:
    """What came back from one model call."""

    message: Message
    usage: Usage = Usage(None, None, 1)
    slip: str = ""  # why the reply can't be used, worded for the model
    model: str = ""
    by_text: bool = False  # tools went by the text protocol
