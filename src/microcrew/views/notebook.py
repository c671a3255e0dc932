"""A run in Jupyter: a picture that follows it, and a `Result` as a table."""

from __future__ import annotations

import contextvars
import threading
import time
from typing import Any

from microcrew.records import events
from microcrew.records.codec import as_text, clip
from microcrew.runtime.trace import Trace
from microcrew.views.console import Console
from microcrew.views.picture import can_draw
from microcrew.views.plot import LARGE, draw, measure
from microcrew.views.progress import COLOURS, progress_of, summary, walk
from microcrew.views.words import as_html, dotted, duration, one_line, tokens

PAUSE = 0.25  # the least time between two pictures
MAX_ROWS = 30
MAX_OUTPUT = 10_000


class Live:
    """The console's log, under one picture that is redrawn in place."""

    def __init__(self) -> None:
        self._console, self._trace = Console(), Trace()
        self._display: Any = None
        self._timer: threading.Timer | None = None
        self._pause = PAUSE
        self._drawing = threading.Lock()

    def __call__(self, event: events.Event) -> None:
        self._trace.add(event)
        if isinstance(event, events.RunStarted):
            self._begin()
        self._console(event)
        if self._display and isinstance(event, events.RunFinished):
            if timer := self._timer:
                timer.cancel()
            self._redraw()
        elif self._display and not self._timer and isinstance(event, events.NodeStarted | events.NodeFinished):
            # The caller sleeps between events, so only a timer can show the last change of a burst.
            self._timer = timer = threading.Timer(self._pause, contextvars.copy_context().run, [self._redraw])
            timer.daemon = True
            timer.start()

    def _begin(self) -> None:
        from IPython.display import DisplayHandle

        graph = self._trace.graph
        lone = [member.kind for member in graph.members] == ["agent"]
        if not lone and can_draw() and measure(graph)[1] <= LARGE:
            self._display = DisplayHandle()  # type: ignore[no-untyped-call]
            self._display.display(draw(graph, self._trace))

    def _redraw(self) -> None:
        with self._drawing:
            self._timer, began = None, time.monotonic()
            trace = Trace(self._trace.events.copy())  # the caller's thread goes on adding events
            self._display.update(draw(trace.graph, trace))
            self._pause = max(PAUSE, 5 * (time.monotonic() - began))


def result_html(trace: Trace) -> str:
    """The status, a row for each node, and the output. Styles are inline, and suit light and dark themes."""
    end = trace.events[-1]
    assert isinstance(end, events.RunFinished)
    progress, nodes = progress_of(trace), list(walk(trace.graph))
    rows = []
    for place, node in nodes[:MAX_ROWS]:
        own = progress[place]
        chain = next(c for c in trace.chains[node.name] if tuple(one.name for one in c) == place)
        result = trace.result(chain)
        said = "" if node.members else result.error or ("" if result.output is None else as_text(result.output))
        facts = (duration(own.seconds) * bool(own.starts), tokens(own.usage), one_line(said, 70))
        name = f"{'&emsp;' * (len(place) - 1)}<b>{as_html(node.name)}</b>"
        cells = (name, _badge(own.status), *map(as_html, facts))
        rows.append("".join(f'<td style="text-align:left;padding:3px 14px 3px 6px">{cell}</td>' for cell in cells))
    if len(nodes) > MAX_ROWS:
        rows.append(f'<td colspan="5" style="text-align:left">and {len(nodes) - MAX_ROWS:,} more nodes</td>')
    asked = "\n".join(f"{question.id}: {question.text}" for question in end.questions)
    text = as_text(end.output) if end.status == "done" else end.error or asked
    heading = dotted(summary(trace)[1], f"run {end.run_id}")
    # The classes keep MathJax from reading $…$ in a model's text as a formula.
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'
        f"<p>{_badge(end.status)} <b>{as_html(trace.graph.name)}</b> · {as_html(heading)}</p>"
        f'<table style="margin:8px 0;table-layout:auto">{"".join(f"<tr>{row}</tr>" for row in rows)}</table>'
        f'<pre style="white-space:pre-wrap;padding:4px 12px;border-left:3px solid {COLOURS[end.status][0]}">'
        f"{as_html(clip(text, MAX_OUTPUT))}</pre></div>"
    )


def _badge(status: str) -> str:
    line, fill = COLOURS[status]
    return f'<span style="color:{line};background:{fill};border-radius:9px;padding:1px 8px">{status}</span>'
