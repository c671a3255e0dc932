"""A run as lines of text. Each line names its node, so the log reads well when many run at once."""

from __future__ import annotations

import json
import math
from typing import TextIO

from microcrew.records import events
from microcrew.records.calls import Path, address
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.views.bar import Bar
from microcrew.views.progress import Address, walk
from microcrew.views.terminal import Terminal
from microcrew.views.values import item_name, readable
from microcrew.views.words import count, dotted, duration, one_line, saving, spent, totals, trouble

SMALL_MAP = 10  # a map of more items shows as a bar
MAX_FAILURES = 5  # of one such map that get a line each
QUIET_SECONDS = 5  # between two lines about the same kind of trouble in such a map
MARKS = {"done": "✓", "failed": "✗", "skipped": "-"}


class Console:
    """A listener that writes one run at a time to a stream, by default `sys.stdout`."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._terminal = Terminal(stream)
        self._say = self._terminal.say
        self._begin(Sketch("", "crew"))

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        bar = next((bar for path, bar in self._bars.items() if _is_inside(event.path, path)), None)
        self._count(event)
        if bar:
            self._show_in_map(event, bar)
        else:
            self._show(event)

    def show_bar(self, bar: Bar, event: events.Event) -> None:
        """Called after each event of a large map. A terminal redraws one line, and a file gets one for each tenth."""
        if bar.finished:
            self._terminal.erase_bar()
        elif self._terminal.interactive:
            if bar is next(iter(self._bars.values())):
                self._terminal.draw_bar(bar, event.time)
        elif bar.ended > bar.logged and bar.ended < bar.items and bar.ended % math.ceil(bar.items / 10) == 0:
            bar.logged = bar.ended
            self._say("…", bar.path, bar.caption)

    def show_ending(self, end: events.NodeFinished, facts: str, said: str) -> None:
        """Called when a node has run, with its output or error."""
        self._say(MARKS.get(end.status, "!"), end.path, facts, said)

    def _begin(self, graph: Sketch) -> None:
        self._nodes = dict(walk(graph))
        self._total = sum(map(_works, self._nodes.values()))
        self._numbers: dict[Address, int] = {}
        self._bars: dict[Path, Bar] = {}
        self._last_trouble: dict[str, float] = {}
        self._saved: dict[Path, Usage] = {}
        self._reused = 0

    def _count(self, event: events.Event) -> None:
        match event:
            case events.RunStarted():
                self._begin(event.graph)
            case events.Planned():
                self._nodes |= walk(Sketch("", "meta", members=(event.graph,)), address(event.path))
                self._total = sum(map(_works, self._nodes.values()))
            case events.NodeStarted() | events.NodeFinished():
                place = address(event.path)
                if place in self._nodes and _works(self._nodes[place]):
                    self._numbers.setdefault(place, len(self._numbers) + 1)
            case events.ModelFinished() | events.ToolFinished() | events.StepFinished():
                self._reused += event.reused

    def _show_in_map(self, event: events.Event, bar: Bar) -> None:
        bar.add(event)
        if isinstance(event, events.ItemFinished):
            if event.status == "failed" and event.path[:-1] == bar.path and bar.failed <= MAX_FAILURES:
                self._say("✗", event.path, dotted(item_name(event.item), "failed"), one_line(event.error, 400))
        elif isinstance(event, events.Asked):
            self._terminal.erase_bar()
            return
        elif isinstance(event, events.Notice) or trouble(event):
            quiet_until = self._last_trouble.get(event.kind, 0) + QUIET_SECONDS
            if event.time >= quiet_until:
                self._last_trouble[event.kind] = event.time
                self._show(event)
        self.show_bar(bar, event)

    def _show(self, event: events.Event) -> None:
        path, node = event.path, self._nodes.get(address(event.path))
        match event:
            case events.RunStarted() if self._total > 1:
                self._say("▸", (event.graph.name,), f"{self._total:,} nodes · run {event.run_id}")
            case events.NodeStarted() | events.NodeFinished(status="done") if node and node.kind == "crew":
                pass  # its members' lines name it
            case events.NodeStarted():
                self._say("▸", path, dotted("started", self._place(path, node)))
            case events.ModelFinished(reused=True):
                self._saved[path] = self._saved.get(path, Usage()) + event.reply.usage
            case events.ModelFinished(reply=reply):
                thought = reply.message.reasoning or (reply.message.content if reply.message.tool_calls else "")
                if thought:
                    self._say("·", path, f"thinks: {one_line(thought)}")
                if reply.problem:
                    self._say("!", path, f"gave an unusable reply: {one_line(reply.problem)}")
            case events.ToolStarted():
                values = {key: json.dumps(value, ensure_ascii=False) for key, value in event.arguments.items()}
                arguments = ", ".join(f"{key}={one_line(value, 60)}" for key, value in values.items())
                self._say("→", path, one_line(f"{event.name}({arguments})"))
            case events.ToolFinished():
                name = f"{event.name} failed" if event.failed else event.name
                name += " (reused)" if event.reused else ""
                self._say("✗" if event.failed else "←", path, f"{name}: {one_line(event.result)}")
            case events.StepFinished() if node and node.kind == "agent":
                self._say("·", path, "answer checked (reused)" if event.reused else "answer checked")
            case events.RoundFinished():
                ended = "ended, condition met" if event.satisfied else "ended"
                self._say("↻", path, f"round {event.round} {ended}")
            case events.MapStarted():
                self._say("…", path, count(event.items, "item"))
                if event.items > SMALL_MAP:
                    self._bars[path] = Bar(event)
                    self.show_bar(self._bars[path], event)
            case events.Asked():
                self._say("?", path, "needs an approval" if event.question.approval else "has a question")
            case events.Notice():
                self._say("!", (), event.text)
            case events.NodeFinished():
                self._show_node(event, node)
            case events.RunFinished():
                self._show_run(event)
            case _ if trouble(event):
                self._say("!", path, one_line(trouble(event), 400))

    def _place(self, path: Path, node: Sketch | None) -> str:
        number = self._numbers.get(address(path))
        if number and self._total > 1:
            return f"{number} of {self._total}"
        return node.note if node else ""

    def _show_node(self, end: events.NodeFinished, node: Sketch | None) -> None:
        mark = MARKS.get(end.status, "!")
        saved = saving(self._saved.pop(end.path, Usage()))
        if bar := self._bars.pop(end.path, None):
            bar.finish(end)
            self.show_bar(bar, end)
            self._say(mark, end.path, dotted(end.status, bar.caption))
        elif end.status == "skipped":
            self._say(mark, end.path, dotted("skipped", end.error))
        elif end.reused:
            self._say("↻", end.path, dotted("reused", saved))
        else:
            facts = dotted(end.status, duration(end.seconds), spent(end.usage), saved)
            self.show_ending(end, facts, _own_words(end, node))

    def _show_run(self, end: events.RunFinished) -> None:
        self._terminal.erase_bar()
        if self._total == 1 and len(self._nodes) == 1 and end.status == "done":
            return  # the one node's line has said it all
        reused = f"{count(self._reused, 'call')} reused" if self._reused else ""
        questions = "\n".join(f"{question.id}: {question.text}" for question in end.questions)
        body = one_line(end.error, 300) or questions
        self._say(MARKS.get(end.status, "!"), (f"Run {end.status}",), dotted(totals(end), reused), body)


def _works(node: Sketch) -> bool:
    """Whether a node counts in "n of m": it does work of its own, rather than hold others."""
    return not node.members and node.kind != "meta"


def _is_inside(path: Path, group: Path) -> bool:
    return len(path) > len(group) and path[: len(group)] == group


def _own_words(end: events.NodeFinished, node: Sketch | None) -> str:
    """A group's output and error are its members', and a node that serves as a tool shows as the tool's result."""
    if node is None or node.members or (node.kind == "meta" and end.error):
        return ""
    if end.error or end.output is None:
        return end.error
    return readable(end.output)[0]
