"""What happens during a run, as `on_event` and `stream` give it. Every view, and the result, is read from these."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from microcrew._attachments import Attachment
from microcrew._messages import Message, NodePath, Outline, Question, Reply, ToolSpec, Usage
from microcrew._values import adapter, jsonable

__all__ = [
    "Answered",
    "Asked",
    "BatchWaiting",
    "Compacted",
    "Event",
    "FellBack",
    "ItemFinished",
    "MapStarted",
    "ModelFinished",
    "ModelStarted",
    "NodeFinished",
    "NodeStarted",
    "Notice",
    "Planned",
    "Retrying",
    "RoundFinished",
    "RunFinished",
    "RunStarted",
    "StepFinished",
    "TextDelta",
    "ToolFinished",
    "ToolStarted",
    "Waiting",
]

Emit = Callable[..., None]  # It takes an event's class, and then that event's own fields.
Status = Literal["done", "failed", "paused", "cancelled", "skipped", "pending"]


@dataclass(frozen=True)
class Event:
    """`node` is the node's name, or `None` for the run itself; `path` adds its groups, round and item."""

    kind: ClassVar[str]
    run_id: str
    node: str | None
    time: float
    path: NodePath


@dataclass(frozen=True)
class RunStarted(Event):
    kind = "run_started"
    graph: Outline
    inputs: dict[str, Any]
    session: str | None = None


@dataclass(frozen=True)
class NodeStarted(Event):
    kind = "node_started"


@dataclass(frozen=True)
class NodeFinished(Event):
    """Also sent for a skipped node. `usage` and `reused` cover everything inside the node."""

    kind = "node_finished"
    status: Status
    output: Any = None
    error: str = ""
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    reused: bool = False
    cut_short: bool = False  # An agent was made to answer early, or a loop ended with its condition unmet.


@dataclass(frozen=True)
class ModelStarted(Event):
    """`messages` are those added since the node's previous call."""

    kind = "model_started"
    model: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    schema: dict[str, Any] | None = None


@dataclass(frozen=True)
class TextDelta(Event):
    """A piece of a reply as it arrives. Only streams carry these; a retry starts the reply again."""

    kind = "text_delta"
    text: str


@dataclass(frozen=True)
class ModelFinished(Event):
    kind = "model_finished"
    reply: Reply
    reused: bool = False


@dataclass(frozen=True)
class ToolStarted(Event):
    kind = "tool_started"
    call_id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class ToolFinished(Event):
    """`result` is whole, even where the model was shown less."""

    kind = "tool_finished"
    call_id: str
    name: str
    result: str
    failed: bool = False
    reused: bool = False
    attachments: tuple[Attachment, ...] = ()


@dataclass(frozen=True)
class StepFinished(Event):
    kind = "step_finished"
    reused: bool = False


@dataclass(frozen=True)
class RoundFinished(Event):
    """A loop ended a round. If the last one is not `satisfied`, the loop reached `max_rounds`."""

    kind = "round_finished"
    round: int
    satisfied: bool


@dataclass(frozen=True)
class MapStarted(Event):
    kind = "map_started"
    items: int


@dataclass(frozen=True)
class ItemFinished(Event):
    """One item of a map has ended. Its path is the map's, and then its number."""

    kind = "item_finished"
    item: Any
    status: Status
    error: str = ""


@dataclass(frozen=True)
class Planned(Event):
    """A node made a crew during the run, which now runs inside it."""

    kind = "planned"
    graph: Outline


@dataclass(frozen=True)
class Waiting(Event):
    """A request is held back for a rate limit, for about `seconds`."""

    kind = "waiting"
    model: str
    seconds: float


@dataclass(frozen=True)
class BatchWaiting(Event):
    """A batch of `lines` requests, sent `seconds` ago, was asked about. The process may safely end meanwhile."""

    kind = "batch_waiting"
    model: str
    wave: int
    lines: int
    done: int
    failed: int
    seconds: float
    state: str


@dataclass(frozen=True)
class Retrying(Event):
    """A request failed, and is sent again after `seconds`, changed if `reason` says so."""

    kind = "retrying"
    model: str
    reason: str
    seconds: float = 0.0


@dataclass(frozen=True)
class FellBack(Event):
    kind = "fell_back"
    model: str
    to: str
    reason: str


@dataclass(frozen=True)
class Notice(Event):
    """Something that the user should know, such as which model was chosen."""

    kind = "notice"
    text: str


@dataclass(frozen=True)
class Compacted(Event):
    """An agent has made room in its window. `history` now stands for the session's earlier turns."""

    kind = "compacted"
    history: tuple[Message, ...]


@dataclass(frozen=True)
class Asked(Event):
    kind = "asked"
    question: Question


@dataclass(frozen=True)
class Answered(Event):
    """A person has answered what was `Asked`."""

    kind = "answered"
    question: Question


@dataclass(frozen=True)
class RunFinished(Event):
    """The last event. Listeners get it with the `Result`; a trace or a store keeps it without."""

    kind = "run_finished"
    status: Status
    output: Any = None
    error: str = ""
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    questions: tuple[Question, ...] = ()
    result: Any = field(default=None, repr=False, compare=False)
    saved: Usage = field(default_factory=Usage)  # what the replayed calls cost when they were made
    failures: tuple[ItemFinished, ...] = field(default=(), repr=False)  # the items of its maps that failed


KINDS = {kind.kind: kind for kind in Event.__subclasses__()}


def dump_event(event: Event) -> dict[str, Any]:
    fields = vars(event) | {"result": None} if isinstance(event, RunFinished) else vars(event)
    return {"kind": event.kind, **jsonable(fields)}


def load_event(data: dict[str, Any]) -> Event:
    return adapter(KINDS[data["kind"]]).validate_python(data)
