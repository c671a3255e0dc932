"""A run's events, and what they say about each node."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from microcrew import events
from microcrew._messages import Message, NodePath, Outline, Usage, address
from microcrew.events import Event, Status

if TYPE_CHECKING:
    import typing_extensions

    OutputT = typing_extensions.TypeVar("OutputT", default=Any)  # a default needs Python 3.13 at run time
else:
    OutputT = TypeVar("OutputT")
E = TypeVar("E", bound=Event)
_WORST_FIRST: tuple[Status, ...] = ("failed", "cancelled", "paused", "pending", "done", "skipped")


@dataclass(frozen=True)
class ToolRecord:
    """One tool call. `result` is whole, and None if the call did not finish."""

    name: str
    arguments: dict[str, Any]
    result: str | None = None
    failed: bool = False
    reused: bool = False


@dataclass(frozen=True)
class ItemFailure:
    """An item of a map that failed."""

    index: int
    item: Any
    error: str


@dataclass(frozen=True)
class NodeResult(Generic[OutputT]):
    """How one node did. `rounds` and `satisfied` are a loop's, and `failures` a map's."""

    name: str
    status: Status = "pending"
    output: OutputT = None  # type: ignore[assignment]
    error: str = ""
    usage: Usage = field(default_factory=Usage)
    seconds: float = 0.0
    reused: bool = False
    messages: list[Message] = field(default_factory=list, repr=False)
    tool_calls: list[ToolRecord] = field(default_factory=list, repr=False)
    rounds: int = field(default=0, repr=False)
    satisfied: bool = field(default=False, repr=False)  # False if it reached `max_rounds`
    failures: list[ItemFailure] = field(default_factory=list, repr=False)
    cut_short: bool = field(default=False, repr=False)  # True if an agent's answer was forced by `max_rounds`.


class Trace:
    """Grows with a run, or is rebuilt from stored events. Text deltas are left out: the replies hold their text."""

    def __init__(self, past: Iterable[Event] = ()) -> None:
        self.events = EventLog()
        self.graph = Outline("", "crew")
        self._by_path: dict[NodePath, list[Event]] = {}
        self._indexed = 0
        self.failed_items: list[events.ItemFinished] = []
        self._chains: dict[str, list[tuple[Outline, ...]]] = {}
        for event in past:
            self.add(event)

    def add(self, event: Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        self.events.append(event)
        if len(event.path) <= 1:
            self._by_path.setdefault(event.path, []).append(event)
        if isinstance(event, events.RunStarted):
            self.graph, self._chains = event.graph, {}
        elif isinstance(event, events.ItemFinished) and event.status == "failed":
            self.failed_items.append(event)
        elif isinstance(event, events.Planned):
            self.graph, self._chains = _graft(self.graph, address(event.path), event.graph), {}

    def at(self, path: NodePath, kind: type[E]) -> list[E]:
        """The events of one kind at exactly this path. Those inside groups are sorted out when first asked for."""
        if len(path) > 1 and self._indexed < len(self.events):
            for event in self.events.since(self._indexed):
                self._indexed += 1
                if len(event.path) > 1:
                    self._by_path.setdefault(event.path, []).append(event)
        return [event for event in self._by_path.get(path, ()) if isinstance(event, kind)]

    @property
    def chains(self) -> dict[str, list[tuple[Outline, ...]]]:
        """For each name, the nodes that have it, outermost first, each with the groups that lead to it."""
        if not self._chains:
            found: list[tuple[Outline, ...]] = [(member,) for member in self.graph.members]
            for chain in found:
                found += [(*chain, member) for member in chain[-1].members]
                self._chains.setdefault(chain[-1].name, []).append(chain)
        return self._chains

    def result(self, chain: tuple[Outline, ...], within: NodePath = ()) -> NodeResult:
        """How the last node of a chain did: in a loop's last round, and over all of a map's items."""
        group, rest = chain[0], chain[1:]
        path = (*within, group.name)
        if not rest:
            return self.result_at(path)
        if not self.at(path, events.NodeStarted):
            return NodeResult(rest[-1].name, "skipped" if self.at(path, events.NodeFinished) else "pending")
        if group.kind == "map":
            counts = [started.items for started in self.at(path, events.MapStarted)]
            if not counts:
                return NodeResult(rest[-1].name, "skipped")
            return _merged(rest[-1].name, [self.result(rest, (*path, item)) for item in range(counts[-1])])
        if group.kind == "loop":
            last = len(self.at(path, events.RoundFinished))
            began = any(self.at((*path, last + 1, member.name), Event) for member in group.members)
            return self.result(rest, (*path, last + began))
        return self.result(rest, path)

    def result_at(self, path: NodePath) -> NodeResult:
        """How a node did at exactly this path."""
        messages: list[Message] = []
        reply: list[Message] = []  # a reply comes back as part of the next call, unless it was the last
        calls: dict[str, ToolRecord] = {}
        result = NodeResult(address(path)[-1])
        for event in self.at(path, Event):
            match event:
                case events.ModelStarted():
                    messages += event.messages
                    reply = []
                case events.ModelFinished():
                    reply = [event.reply.message]
                case events.ToolStarted():
                    calls[event.call_id] = ToolRecord(event.name, event.arguments)
                case events.ToolFinished() if event.call_id in calls:
                    outcome = (event.result, event.failed, event.reused)
                    calls[event.call_id] = ToolRecord(event.name, calls[event.call_id].arguments, *outcome)
                case events.RoundFinished():
                    result = replace(result, rounds=event.round, satisfied=event.satisfied)
                case events.MapStarted():
                    result = replace(result, failures=self._failed_items(path))
                case events.NodeFinished():
                    ending = ("status", "output", "error", "usage", "seconds", "reused", "cut_short")
                    result = replace(result, **{name: getattr(event, name) for name in ending})
        return replace(result, messages=messages + reply, tool_calls=list(calls.values()))

    def _failed_items(self, path: NodePath) -> list[ItemFailure]:
        ends = [end for end in self.failed_items if end.path[:-1] == path]
        failures = [ItemFailure(int(end.path[-1]), end.item, end.error) for end in ends]
        return sorted(failures, key=lambda failure: failure.index)


def _merged(name: str, items: list[NodeResult]) -> NodeResult:
    ran = [item for item in items if item.status != "skipped"]
    return NodeResult(
        name,
        min((item.status for item in items), key=_WORST_FIRST.index, default="done"),
        [item.output for item in items],
        next((f"item {n}: {item.error}" for n, item in enumerate(items) if item.status == "failed"), ""),
        sum((item.usage for item in items), Usage()),
        max((item.seconds for item in items), default=0.0),
        bool(ran) and all(item.reused for item in ran),
        [message for item in items for message in item.messages],
        [call for item in items for call in item.tool_calls],
        failures=[failure for item in items for failure in item.failures],
        cut_short=any(item.cut_short for item in items),
    )


def _graft(graph: Outline, names: tuple[str, ...], new: Outline) -> Outline:
    if not names:
        return replace(graph, members=(*graph.members, new))
    return replace(graph, members=tuple(_graft(m, names[1:], new) if m.name == names[0] else m for m in graph.members))


# A run's events in memory. Those of a very long run are compressed, since most are never looked at.

MAX_PLAIN = 20_000  # of the latest events, which are kept as they are
BLOCK = 2_000
_OUR_RECORDS = ("microcrew.events", "microcrew._messages")
_UNCHANGING = {str, int, float, bool, type(None), tuple}


class EventLog:
    def __init__(self) -> None:
        self._blocks: list[_Block] = []
        self.latest: list[Event] = []

    def append(self, event: Event) -> None:
        self.latest.append(event)
        if len(self.latest) > MAX_PLAIN:
            self._blocks.append(_Block(self.latest[:BLOCK]))
            del self.latest[:BLOCK]

    def __len__(self) -> int:
        return BLOCK * len(self._blocks) + len(self.latest)

    def __iter__(self) -> Iterator[Event]:
        return self.since(0)

    def since(self, position: int) -> Iterator[Event]:
        for number in range(position // BLOCK, len(self._blocks)):
            yield from self._blocks[number].events()[max(position - number * BLOCK, 0) :]
        yield from self.latest[max(position - len(self._blocks) * BLOCK, 0) :]


class _Block:
    """Only our own records are pickled, and only in memory. Any other object, such as an output, is held as it is."""

    def __init__(self, events: list[Event]) -> None:
        import pickle  # here, since few runs are this long

        held: dict[int, Any] = {}

        class Pickler(pickle.Pickler):
            def persistent_id(self, value: Any) -> int | None:
                if type(value) in _UNCHANGING or type(value).__module__ in _OUR_RECORDS:
                    return None
                held[id(value)] = value
                return id(value)

        file = io.BytesIO()
        Pickler(file).dump(tuple(events))
        self._data, self._held = zlib.compress(file.getvalue(), level=1), held

    def events(self) -> tuple[Event, ...]:
        import pickle

        class Unpickler(pickle.Unpickler):
            persistent_load = self._held.__getitem__

        events: tuple[Event, ...] = Unpickler(io.BytesIO(zlib.decompress(self._data))).load()
        return events
