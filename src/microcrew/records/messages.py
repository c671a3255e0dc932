"""A conversation with a model, in terms that belong to no provider."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from microcrew.records.attachment import Attachment
from microcrew.records.calls import Path
from microcrew.records.record import Record, record
from microcrew.records.usage import UNREPORTED, Usage


@record
class ToolSpec(Record):
    """What a model is told about a tool."""

    name: str
    description: str
    parameters: dict[str, Any]


@record
class ToolCall(Record):
    """A model's wish to use a tool."""

    name: str
    arguments: dict[str, Any] = field(default_factory=dict)
    id: str = ""
    problem: str = ""  # why the arguments could not be read; they are then empty
    opaque: Any = None  # what the service wants back with this call
    written: str = ""  # the arguments as they came, if they could not be read


@record
class Message(Record):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""  # on a tool's result: the call that it answers
    name: str = ""  # on a tool's result: the tool
    reasoning: str = ""  # for the trace; never part of an output
    opaque: Any = None  # what the service wants back with this message
    issuer: str = ""  # the only model that may be sent the opaque fields
    attachments: tuple[Attachment, ...] = ()  # on a user's message or a tool's result; `content` names each


@record
class Task(Record):
    """The parts of the message that sets an agent's task, for a model that needs them laid out in its own way."""

    position: int  # of that message in the conversation
    context: tuple[tuple[str, str], ...]  # each sender's name, or "", and its text
    text: str  # all that follows the context
    lesson: tuple[Message, ...] = ()  # example turns to go before it, for a small model; in no key


@dataclass(eq=False)
class ModelRequest:
    """What a model is asked."""

    path: Path
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    schema: dict[str, Any] | None = None  # for the answer; never set together with tools
    known: int = 0  # how many of the messages the node's earlier requests held
    task: Task | None = None
    answer_schema: dict[str, Any] | None = None  # on every turn, even one with tools; in no key, and never sent


@record
class Reply(Record):
    """What came back from one model call."""

    # Format 1 of the store calls `problem` a slip.
    __pydantic_config__: ClassVar = {
        "alias_generator": lambda name: "slip" if name == "problem" else name,
        "validate_by_name": True,
    }

    message: Message
    usage: Usage = UNREPORTED
    problem: str = ""  # why the reply can't be used, worded for the model
    model: str = ""
    by_text: bool = False  # tools went by the text protocol
    finish_reason: str = ""  # stop, length, content_filter, tool_call or error; "" in a reply stored without one
