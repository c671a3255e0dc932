"""How far a run has got: each node over all its rounds and items, and a bar for a large map."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from microcrew import events
from microcrew._core.trace import Trace
from microcrew._messages import NodePath, Outline, Usage, address
from microcrew.views.words import any_of, dotted, duration, ending, spent

Address = tuple[str, ...]

# Each status with its line and fill colours. A node that ran several times has the first that any of them had.
COLOURS = {
    "waiting": ("#be185d", "#fce7f3"),
    "running": ("#1d4ed8", "#dbeafe"),
    "failed": ("#b91c1c", "#fee2e2"),
    "cancelled": ("#c2410c", "#ffedd5"),
    "paused": ("#92400e", "#fef3c7"),
    "cut short": ("#854d0e", "#fef9c3"),
    "done": ("#166534", "#dcfce7"),
    "reused": ("#6d28d9", "#ede9fe"),
    "skipped": ("#526077", "#f1f5f9"),
    "pending": ("#526077", "#ffffff"),
}


def is_for_summary(event: events.Event) -> bool:
    """An agent's calls for a summary are at its path plus the number 0. So is the end of a map's first item."""
    return event.path[-1:] == (0,) and not isinstance(event, events.ItemFinished)


@dataclass
class NodeProgress:
    """One node. `seconds` is the time in which any of its rounds or items was running."""

    starts: int = 0
    is_loop: bool = False
    running: set[NodePath] = field(default_factory=set)
    asking: Counter[NodePath] = field(default_factory=Counter)  # How many questions each of those has open.
    calling: Counter[tuple[NodePath, str]] = field(default_factory=Counter)  # A call that was edited starts twice.
    remarks: set[str] = field(default_factory=set)
    since: float = 0.0
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    endings: Counter[str] = field(default_factory=Counter)
    end: events.NodeFinished | None = None  # Its first failure, or else its last ending.

    def add(self, event: events.Event) -> None:
        match event:
            case events.NodeStarted():
                if not self.running:
                    self.since = event.time
                self.starts += 1
                self.running.add(event.path)
            case events.Asked():
                self.asking[event.path] += 1
                if event.question.in_doubt:
                    self.remarks.add("call in doubt")
            case events.Answered() if event.path in self.asking:
                self.asking[event.path] -= 1
            case events.ToolStarted():
                self.calling[event.path, event.call_id] += 1
            case events.ToolFinished() if self.calling.pop((event.path, event.call_id), 0) > 1:
                self.remarks.add("call edited")
            case events.ModelFinished() if is_for_summary(event):
                self.remarks.add("summarised")
            case events.RoundFinished():
                self.is_loop = True
            case events.NodeFinished():
                if not self.endings["failed"]:
                    self.end = event
                if event.cut_short and self.is_loop:
                    self.remarks.add("condition not met")
                self.usage += event.usage
                self.endings[ending(event)] += 1
                self.asking.pop(event.path, None)
                if event.path in self.running:  # A node that is skipped, or whose condition raises, never starts.
                    self.running.remove(event.path)
                    self.seconds += event.time - self.since
                    self.since = event.time

    @property
    def status(self) -> str:
        if self.running:
            return "waiting" if any(self.asking.values()) else "running"
        return next((status for status in COLOURS if self.endings[status]), "pending")

    @property
    def words(self) -> str:
        """The status, for those who can't tell the colours apart, and how often the node ran."""
        status = "waiting for a person" if self.status == "waiting" else self.status
        if self.starts > 1 and status in ("failed", "cut short"):
            status = f"{self.endings[status]:,} of {self.endings.total():,} {status}"
        elif self.starts > 1:
            status = f"{status} · {self.starts:,}×"
        return dotted(status, *sorted(self.remarks))

    @property
    def caption(self) -> str:
        if self.running or self.status == "reused" or not self.starts:
            return self.words
        return dotted(self.words.removeprefix("done").removeprefix(" · "), duration(self.seconds), spent(self.usage))


class Progress:
    """A whole run. `end` is None until it has ended."""

    def __init__(self, past: Iterable[events.Event] = ()) -> None:
        self.end: events.RunFinished | None = None
        self._nodes: dict[Address, NodeProgress] = defaultdict(NodeProgress)
        self._shape = Trace()  # It gets only the events that give the graph.
        self.batches: dict[tuple[str, int, int], events.BatchWaiting] = {}  # The latest news of each.
        for event in past:
            self.add(event)

    def add(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted | events.Planned):
            self._shape.add(event)
        elif isinstance(event, events.RunFinished):
            self.end = event
        elif isinstance(event, events.BatchWaiting):
            self.batches[event.model, event.wave, event.lines] = event
        else:
            self._nodes[address(event.path)].add(event)

    @property
    def graph(self) -> Outline:
        return self._shape.graph

    @property
    def cut_short(self) -> str:
        """How many answers and loops were, in words."""
        return any_of(sum(node.endings["cut short"] for node in self._nodes.values()), "cut short")

    def __getitem__(self, place: Address) -> NodeProgress:
        node = self._nodes[place]
        if node.status == "pending" and len(place) > 1 and self[place[:-1]].status in ("skipped", "done", "cut short"):
            return NodeProgress(endings=Counter(["skipped"]))
        return node


def walk(group: Outline, within: Address = ()) -> Iterator[tuple[Address, Outline]]:
    """Every node inside a group, each group before its members."""
    for member in group.members:
        yield (*within, member.name), member
        yield from walk(member, (*within, member.name))


def critical_path(group: Outline, progress: Progress, within: Address = ()) -> dict[Address, str | None]:
    """The chain of nodes whose times add up to the most, each with the name of the one before it."""
    seconds: dict[str, float] = {}  # of the longest chain that ends at each node
    before: dict[str, str | None] = {}
    for member in group.members:
        node = progress[*within, member.name]
        if node.starts:
            ran = {name: seconds[name] for name, _ in member.after if name in seconds}
            before[member.name] = max(ran, key=ran.__getitem__, default=None)
            seconds[member.name] = node.seconds + max(ran.values(), default=0)
    members = {member.name: member for member in group.members}
    path: dict[Address, str | None] = {}
    name = max(reversed(seconds), key=seconds.__getitem__, default=None)
    while name:
        path[*within, name] = before[name]
        path |= critical_path(members[name], progress, (*within, name))
        name = before[name]
    return path


class Bar:
    """How far a large map has got. It is given the events inside that map."""

    def __init__(self, start: events.MapStarted) -> None:
        self.path, self.items = start.path, start.items
        self.ended = 0
        self.counts: Counter[str] = Counter()
        self.finished = False
        self.logged = 0  # How many had ended when a log last said so.
        self._began = self._now = start.time
        self._usage = Usage()
        self._replayed: dict[str | int, bool] = {}  # For each item under way, whether all its calls so far were.

    def add(self, event: events.Event) -> None:
        self._now = event.time
        item = event.path[len(self.path)]
        if isinstance(event, events.ModelFinished | events.ToolFinished | events.StepFinished):
            self._replayed[item] = event.reused and self._replayed.get(item, True)
        if isinstance(event, events.ModelFinished) and not event.reused:
            self._usage += event.reply.usage
        if isinstance(event, events.NodeFinished):
            self.counts["cut short"] += event.cut_short
        if isinstance(event, events.ItemFinished) and event.path[:-1] == self.path:
            is_reused = self._replayed.pop(item, False) and event.status == "done"
            self.ended += event.status != "cancelled"
            self.counts["reused" if is_reused else event.status] += 1

    def holds(self, path: NodePath) -> bool:
        return len(path) > len(self.path) and path[: len(self.path)] == self.path

    def finish(self, end: events.NodeFinished) -> None:
        self.finished, self._now = True, end.time

    @property
    def caption(self) -> str:
        counts = (any_of(self.counts[status], status) for status in ("failed", "paused", "cut short", "reused"))
        return dotted(f"{self.ended:,} of {self.items:,} items", *counts, self._time(), spent(self._usage))

    def _time(self) -> str:
        elapsed = self._now - self._began
        if self.finished:
            return duration(elapsed)
        worked = self.ended - self.counts["reused"]  # Replayed items take no time, and say nothing of the pace.
        if not worked or self.ended == self.items:
            return ""
        return f"{duration(max(1, elapsed / worked * (self.items - self.ended)))} left"
