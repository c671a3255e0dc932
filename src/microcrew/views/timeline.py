"""A run as a tree of rows, one for each time that a node ran, with what it did when."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from microcrew import events
from microcrew._core.trace import EventLog
from microcrew._messages import NodePath, Usage, address
from microcrew.views.progress import Progress, is_for_summary, walk
from microcrew.views.words import ending, item_name, trouble

UNITS = {"loop": "round", "map": "item", "agent": "call"}  # What the number after a node of each kind counts.


@dataclass
class Span:
    kind: str  # whole, model, tool, failed, wait or person
    words: str
    start: float
    end: float = inf


@dataclass(eq=False)
class Row:
    number: int
    path: NodePath
    kind: str  # its node's
    parent: Row | None
    own: list[events.Event]
    status: str
    until: float  # when it ended, or when the run broke off
    end: events.NodeFinished | None = None
    item: events.ItemFinished | None = None  # the one that it is a member's row for
    unit: str = ""  # what the number before its name counts
    children: list[Row] = field(default_factory=list)

    @property
    def which(self) -> str:
        """Such as `round 2`, or an item's content."""
        if not self.unit:
            return ""
        name = item_name(self.item.item) if self.item else ""
        return f"#{self.path[-2]} {name}" if name else f"{self.unit} {self.path[-2]}"

    @property
    def lineage(self) -> list[Row]:
        return [*self.parent.lineage, self] if self.parent else [self]

    @property
    def failed_tools(self) -> list[events.ToolFinished]:
        return [event for event in self.own if isinstance(event, events.ToolFinished) and event.failed]

    @property
    def troubled(self) -> bool:
        return self.status in ("failed", "paused", "waiting", "cut short") or bool(self.failed_tools)

    @property
    def usage(self) -> Usage:
        """Without that of the nodes inside it."""
        paid = (event for event in self.own if isinstance(event, events.ModelFinished) and not event.reused)
        return sum((event.reply.usage for event in paid), Usage())

    @cached_property
    def spans(self) -> list[Span]:
        """The node's own time first, then its calls and waits."""
        spans: list[Span] = []
        unended: dict[str, Span] = {}

        def begin(key: str, span: Span) -> None:
            spans.append(span)
            unended[key] = span

        def end(key: str, time: float) -> None:
            if span := unended.pop(key, None):
                span.end = min(span.end, time)

        for event in self.own:
            match event:
                case events.NodeStarted():
                    begin("node", Span("whole", "in all", event.time))
                case events.ModelStarted():
                    # A run that was stored without its answers has no other end for a question.
                    for key in unended.keys() - {"node"}:
                        end(key, event.time)
                    begin("model", Span("model", "summary" if is_for_summary(event) else event.model, event.time))
                case events.Waiting() | events.Retrying():
                    end("wait", event.time)
                    begin("wait", Span("wait", trouble(event), event.time, event.time + event.seconds))
                case events.ModelFinished():
                    end("wait", event.time)
                    end("model", event.time)
                case events.ToolStarted() if f"tool {event.call_id}" not in unended:  # An edit starts it again.
                    begin(f"tool {event.call_id}", Span("tool", event.name, event.time))
                case events.ToolFinished() if f"tool {event.call_id}" in unended:
                    if event.failed:
                        unended[f"tool {event.call_id}"].kind = "failed"
                    end(f"tool {event.call_id}", event.time)
                case events.Asked():
                    begin(event.question.id, Span("person", "waiting for a person", event.time))
                case events.Answered():
                    end(event.question.id, event.time)
        for key in list(unended):
            end(key, self.until)
        return spans


def rows_of(past: EventLog, progress: Progress) -> list[Row]:
    """In the order in which they began, and then the nodes that the run never reached."""
    by_path: dict[NodePath, list[Any]] = defaultdict(list)
    for event in past:
        by_path[event.path[:-1] if is_for_summary(event) else event.path].append(event)
    paths = [event.path for event in past if isinstance(event, events.NodeStarted | events.NodeFinished)]
    reached = set(map(address, paths))
    paths += [place for place, _ in walk(progress.graph) if place not in reached]
    kinds = {place: node.kind for place, node in walk(progress.graph)}
    rows: dict[NodePath, Row] = {}
    for path in dict.fromkeys(paths):
        own = by_path[path]
        parent = rows.get(path[:-1]) or rows.get(path[:-2])  # A number may stand between the two.
        kind = kinds.get(address(path), "agent")  # the graph lacks an agent that serves as a tool
        row = rows[path] = Row(len(rows), path, kind, parent, own, "", past.latest[-1].time)
        row.end = next((event for event in reversed(own) if isinstance(event, events.NodeFinished)), None)
        if row.end:
            row.status, row.until = ending(row.end), row.end.time
        elif own:
            row.status = "waiting" if progress[address(path)].asking.get(path) else "running"
        else:
            row.status = progress[address(path)].status
        if parent:
            parent.children.append(row)
        if len(path) > 1 and isinstance(path[-2], int):
            row.unit = UNITS.get(kinds.get(address(path[:-1]), "agent"), "pass")
            row.item = next((event for event in by_path[path[:-1]] if isinstance(event, events.ItemFinished)), None)
    for row in rows.values():
        row.children.sort(key=lambda child: child.path[-2] if child.unit in ("item", "round") else 0)
    return list(rows.values())


def in_trouble(rows: list[Row]) -> list[Row]:
    """Those that failed come first, so that a tool which often fails can't crowd them out."""
    return sorted((row for row in rows if row.troubled), key=lambda row: row.status != "failed")
