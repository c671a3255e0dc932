"""What happens during a run. Every view, and the result itself, is read from these."""

from __future__ import annotations

from dataclasses import field
from typing import Any, ClassVar, Literal

from microcrew.records.attachment import Attachment
from microcrew.records.calls import Path, Question
from microcrew.records.messages import Message, Reply, ToolSpec
from microcrew.records.record import Record, record
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.records.values import adapter, jsonable

Status = Literal["done", "failed", "paused", "cancelled", "skipped", "pending"]


@record
class Event(Record):
    """`node` is the node's name, or `None` for the run itself; `path` adds its groups, round and item."""

    kind: ClassVar[str]
    run_id: str
    node: str | None
    time: float
    path: Path


@record
class RunStarted(Event):
    kind = "run_started"
    graph: Sketch
    inputs: dict[str, Any]
    session: str | None = None


@record
class NodeStarted(Event):
    kind = "node_started"


@record
class NodeFinished(Event):
    """Also sent for a skipped node. `usage` and `reused` cover everything inside the node."""

    kind = "node_finished"
    status: Status
    output: Any = None
    error: str = ""
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    reused: bool = False


@record
class ModelStarted(Event):
    """`messages` are those added since the node's previous call."""

    kind = "model_started"
    model: str
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    schema: dict[str, Any] | None = None


@record
class TextDelta(Event):
    """A piece of a reply as it arrives. Only streams carry these; a retry starts the reply again."""

    kind = "text_delta"
    text: str


@record
class ModelFinished(Event):
    kind = "model_finished"
    reply: Reply
    reused: bool = False


@record
class ToolStarted(Event):
    kind = "tool_started"
    call_id: str
    name: str
    arguments: dict[str, Any]


@record
class ToolFinished(Event):
    """`result` is whole, even where the model was shown less."""

    kind = "tool_finished"
    call_id: str
    name: str
    result: str
    failed: bool = False
    reused: bool = False
    attachments: tuple[Attachment, ...] = ()


@record
class StepFinished(Event):
    kind = "step_finished"
    reused: bool = False


@record
class RoundFinished(Event):
    """A loop ended a round. If the last one is not `satisfied`, the loop reached `max_rounds`."""

    kind = "round_finished"
    round: int
    satisfied: bool


@record
class MapStarted(Event):
    kind = "map_started"
    items: int


@record
class ItemFinished(Event):
    """One item of a map has ended. Its path is the map's, and then its number."""

    kind = "item_finished"
    item: Any
    status: Status
    error: str = ""


@record
class Planned(Event):
    """A node made a crew during the run, which now runs inside it."""

    kind = "planned"
    graph: Sketch


@record
class Waiting(Event):
    """A request is held back for a rate limit, for about `seconds`."""

    kind = "waiting"
    model: str
    seconds: float


@record
class Retrying(Event):
    """A request failed, and is sent again after `seconds`, changed if `reason` says so."""

    kind = "retrying"
    model: str
    reason: str
    seconds: float = 0.0


@record
class FellBack(Event):
    kind = "fell_back"
    model: str
    to: str
    reason: str


@record
class Notice(Event):
    """Something that the user should know, such as which model was chosen."""

    kind = "notice"
    text: str


@record
class Asked(Event):
    kind = "asked"
    question: Question


@record
class Answered(Event):
    """A person has answered what was `Asked`."""

    kind = "answered"
    question: Question


@record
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
