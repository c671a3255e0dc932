"""A run in Jupyter: a picture and bars that follow it, and a `Result` as a table."""

from __future__ import annotations

import contextvars
import itertools
import re
import threading
import time
from collections.abc import Iterator
from typing import Any

from microcrew.records import events
from microcrew.records.attachment import Attachment
from microcrew.records.calls import label
from microcrew.records.values import clip
from microcrew.runtime.event_log import EventLog
from microcrew.runtime.trace import Trace
from microcrew.views import pages
from microcrew.views.bar import Bar
from microcrew.views.console import Console
from microcrew.views.plot import LARGE, measure, picture_of
from microcrew.views.progress import NodeProgress, Progress, walk
from microcrew.views.repeats import Seen
from microcrew.views.values import readable
from microcrew.views.words import harmless, totals

PAUSE = 0.25  # the least time between two drawings
MAX_ROWS = 30
MAX_ATTACHMENTS = 12
MAX_OUTPUT = 10_000
MARKDOWN = re.compile(r"^(#+ |[-*] |1\. |```|\|)|\*\*\w", re.MULTILINE)  # a heading, list, code, table or bold text


class Live(Console):
    """The console's log, with a picture above it and a bar for each large map, which are redrawn in place."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__()
        self._new_display: Any = DisplayHandle
        self._progress = Progress()
        self._picture: Any = None
        self._displays: dict[Bar, Any] = {}
        self._timer: threading.Timer | None = None
        self._pause = PAUSE
        self._reading = threading.Lock()  # the timer's thread reads what the caller's changes
        self._drawing = threading.Lock()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        with self._reading:
            self._progress.add(event)
            if isinstance(event, events.RunStarted):
                self._show_picture(event)
            super().__call__(event)
            if not self._timer:
                # The caller sleeps between events, so only a timer can show the last change of a burst.
                self._timer = threading.Timer(self._pause, contextvars.copy_context().run, [self._redraw])
                self._timer.daemon = True
                self._timer.start()
            timer = self._timer
        if isinstance(event, events.RunFinished):
            timer.cancel()
            self._redraw()

    def show_bar(self, bar: Bar, event: events.Event) -> None:
        if bar not in self._displays:
            self._displays[bar] = self._new_display()
            self._displays[bar].display(_bar_output(bar), raw=True)

    def show_ending(self, end: events.NodeFinished, facts: str, said: str) -> None:
        if not (isinstance(end.output, str) and MARKDOWN.search(said)):
            super().show_ending(end, facts, said)
            return
        super().show_ending(end, facts, "")
        answer = harmless(clip(said, MAX_OUTPUT))
        output = {"text/plain": answer, "text/html": pages.render("answer.html", answer=answer)}
        self._new_display().display(output, raw=True)

    def _show_picture(self, start: events.RunStarted) -> None:
        lone = [member.kind for member in start.graph.members] == ["agent"]
        if lone or measure(start.graph)[1] > LARGE:
            return
        output = picture_of(start.graph, self._progress, {})._repr_mimebundle_()
        if "image/svg+xml" in output:
            self._picture = self._new_display()
            self._picture.display(output, raw=True)

    def _redraw(self) -> None:
        with self._drawing:
            began = time.monotonic()
            with self._reading:
                self._timer = None
                bars = [(display, _bar_output(bar)) for bar, display in self._displays.items()]
                self._displays = {bar: display for bar, display in self._displays.items() if not bar.finished}
                picture = self._picture and picture_of(self._progress.graph, self._progress, {})
            for display, output in bars:
                display.update(output, raw=True)
            if picture:
                self._picture.update(picture)
            self._pause = max(PAUSE, 5 * (time.monotonic() - began))


def result_html(trace: Trace) -> str:
    """The status, a row for each node, and the output."""
    progress = Progress(trace.events)
    end = progress.end
    assert end
    nodes = list(walk(progress.graph))
    rows = [
        (place, progress[place], "" if node.members else _said(progress[place])) for place, node in nodes[:MAX_ROWS]
    ]
    attachments = list(dict.fromkeys(_attachments(trace.events)))
    return pages.render(
        "result.html",
        name=progress.graph.name,
        end=end,
        totals=totals(end),
        rows=rows,
        other_nodes=len(nodes[MAX_ROWS:]),
        output=clip(readable(end.output, indent=2)[0], MAX_OUTPUT),
        attachments=attachments[:MAX_ATTACHMENTS],
        other_attachments=len(attachments[MAX_ATTACHMENTS:]),
        seen=Seen(),
    )


def _bar_output(bar: Bar) -> dict[str, str]:
    name = label(bar.path)
    return {"text/plain": f"{name}  {bar.caption}", "text/html": pages.render("bar.html", bar=bar, name=name)}


def _said(node: NodeProgress) -> str:
    end = node.telling
    if end is None or (end.output is None and not end.error):
        return ""
    return end.error or readable(end.output)[0]


def _attachments(past: EventLog) -> Iterator[Attachment]:
    """Those of the output first."""
    for event in itertools.chain(past.latest[-1:], past):
        match event:
            case events.RunStarted():
                yield from readable(event.inputs)[1]
            case events.NodeFinished() | events.RunFinished():
                yield from readable(event.output)[1]
            case events.ToolFinished():
                yield from event.attachments
