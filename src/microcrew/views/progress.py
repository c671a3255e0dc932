"""How far each node of a graph has got, over all its rounds and items, and which path took longest."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field

from microcrew.records import events
from microcrew.records.calls import Path, address
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.runtime.trace import Trace
from microcrew.views.words import cost, dotted, duration, tokens

Address = tuple[str, ...]

# Each status with its line and fill colours. A node that ran several times has the first that any of them had.
COLOURS = {
    "running": ("#2563eb", "#dbeafe"),
    "failed": ("#dc2626", "#fee2e2"),
    "cancelled": ("#c2410c", "#ffedd5"),
    "paused": ("#b45309", "#fef3c7"),
    "done": ("#15803d", "#dcfce7"),
    "reused": ("#7c3aed", "#ede9fe"),
    "skipped": ("#64748b", "#f1f5f9"),
    "pending": ("#64748b", "#ffffff"),
}


@dataclass
class Progress:
    """One node. `seconds` is the time in which any of its rounds or items was running."""

    starts: int = 0
    running: int = 0
    since: float = 0.0
    seconds: float = 0.0
    usage: Usage = field(default_factory=Usage)
    endings: set[str] = field(default_factory=set)

    @property
    def status(self) -> str:
        return "running" if self.running else next((status for status in COLOURS if status in self.endings), "pending")

    @property
    def caption(self) -> str:
        """The status is in words too, for those who can't tell the colours apart."""
        times = f"{self.starts:,}×" * (self.starts > 1)
        if self.status in ("running", "reused") or not self.starts:
            return dotted(self.status, times)
        return dotted(self.status * (self.status != "done"), times, duration(self.seconds), tokens(self.usage))


def progress_of(trace: Trace) -> dict[Address, Progress]:
    nodes = {place: Progress() for place, _ in walk(trace.graph)}
    started: set[Path] = set()
    for event in trace.events:
        if isinstance(event, events.NodeStarted):
            node = nodes.setdefault(address(event.path), Progress())
            started.add(event.path)
            node.since = node.since if node.running else event.time
            node.starts, node.running = node.starts + 1, node.running + 1
        elif isinstance(event, events.NodeFinished):
            node = nodes.setdefault(address(event.path), Progress())
            node.usage += event.usage
            node.endings.add("reused" if event.reused else event.status)
            if event.path in started:  # a node that is skipped, or whose condition raises, ends without starting
                node.running -= 1
                node.seconds, node.since = node.seconds + event.time - node.since, event.time
    for place, node in nodes.items():
        around = nodes.get(place[:-1])
        if node.status == "pending" and around and around.status in ("skipped", "done"):
            node.endings.add("skipped")
    return nodes


def walk(group: Sketch, within: Address = ()) -> Iterator[tuple[Address, Sketch]]:
    """Every node inside a group, each group before its members."""
    for member in group.members:
        yield (*within, member.name), member
        yield from walk(member, (*within, member.name))


def critical_path(group: Sketch, nodes: dict[Address, Progress], within: Address = ()) -> dict[Address, str | None]:
    """The chain of nodes whose times add up to the most, each with the name of the one before it."""
    longest: dict[str, tuple[float, str | None, Sketch]] = {}
    for member in group.members:
        if (node := nodes[*within, member.name]).starts:
            before = max((n for n, _ in member.after if n in longest), key=lambda n: longest[n][0], default=None)
            longest[member.name] = (node.seconds + (longest[before][0] if before else 0), before, member)
    path: dict[Address, str | None] = {}
    name = max(reversed(longest), key=lambda n: longest[n][0], default=None)
    while name:
        _, before, member = longest[name]
        path |= {(*within, name): before} | critical_path(member, nodes, (*within, name))
        name = before
    return path


def summary(trace: Trace) -> tuple[str, str]:
    """A run's status, and what it took."""
    if not (trace.events and isinstance(end := trace.events[-1], events.RunFinished)):
        return "running", ""
    return end.status, cost(end)
