"""A run in Jupyter: a picture and bars that follow it, a `Result` as a table, and a short traceback."""

from __future__ import annotations

import contextvars
import itertools
import pathlib
import sys
import sysconfig
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from microcrew import events
from microcrew._attachments import Attachment
from microcrew._core.graph import Node
from microcrew._core.trace import EventLog, Trace
from microcrew._messages import Usage, label
from microcrew._values import clip
from microcrew.errors import RunError
from microcrew.views import pages
from microcrew.views.console import Console
from microcrew.views.pages import Seen
from microcrew.views.plot import LARGE, measure, picture_of
from microcrew.views.progress import Bar, Progress, walk
from microcrew.views.words import ending, harmless, readable

PAUSE = 0.25  # The least time between two drawings.
MAX_OUTPUT = 10_000


class Live(Console):
    """The console's log, with a picture above it and a bar for each large map, which are redrawn in place."""

    def __init__(self) -> None:
        from IPython.display import DisplayHandle

        super().__init__()
        self._new_display: Any = DisplayHandle
        self._picture: Any = None
        self._displays: dict[Bar, Any] = {}
        self._timer: threading.Timer | None = None
        self._pause = PAUSE
        self._reading = threading.Lock()  # The timer's thread reads what the caller's thread changes.
        self._drawing = threading.Lock()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        with self._reading:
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
        if not (isinstance(end.output, str) and pages.MARKDOWN.search(said)):
            super().show_ending(end, facts, said)
            return
        super().show_ending(end, facts, "")
        answer = harmless(clip(said, MAX_OUTPUT))
        output = {"text/plain": answer, "text/html": pages.render("answer.html", answer=answer, status=ending(end))}
        self._new_display().display(output, raw=True)

    def _show_picture(self, start: events.RunStarted) -> None:
        lone = [member.kind for member in start.graph.members] == ["agent"]
        if lone or measure(start.graph)[1] > LARGE:
            return
        output = picture_of(start.graph, Progress())._repr_mimebundle_()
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
                picture = self._picture and picture_of(self.progress.graph, self.progress)
            for display, output in bars:
                display.update(output, raw=True)
            if picture:
                self._picture.update(picture)
            self._pause = max(PAUSE, 5 * (time.monotonic() - began))


def result_html(trace: Trace, in_all: Usage) -> str:
    """The status, a row for each node, and the output."""
    progress = Progress(trace.events)
    assert progress.end
    return pages.render(
        "result.html",
        progress=progress,
        in_all=in_all,
        nodes=list(walk(progress.graph)),
        output=clip(readable(progress.end.output, indent=2)[0], MAX_OUTPUT),
        attachments=list(dict.fromkeys(_attachments(trace.events))),
        seen=Seen(),
    )


def _bar_output(bar: Bar) -> dict[str, str]:
    name = label(bar.path)
    return {"text/plain": f"{name}  {bar.caption}", "text/html": pages.render("bar.html", bar=bar, name=name)}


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


MAX_FRAMES = 8  # Of one exception, only the innermost are shown.
LIBRARIES = (str(pathlib.Path(__file__).parents[1]), *map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))


def short_traceback(error: BaseException, result: Any) -> list[str]:
    """The user's own frames, the cause, and the line that resumes. Call it while `error` is on its way out."""
    shell = sys.modules["IPython"].get_ipython()
    frames = _own(traceback.extract_stack()) + _own(traceback.extract_tb(error.__traceback__))
    if error.__cause__:
        frames += _own(traceback.extract_tb(error.__cause__.__traceback__))
    lines = []
    for frame in frames:
        place = " ".join(shell.compile.format_code_name(frame.filename) or ("File", frame.filename))
        function = "" if frame.name == "<module>" else f", in {frame.name}"
        lines.append(f"{place}, line {frame.lineno}{function}\n    {frame.line}")
    said = str(error) if isinstance(error, Exception) else "The run was interrupted."
    lines.append(f"\n{type(error).__name__}: {said}")
    lines += getattr(error, "__notes__", [])
    lines += _how_to_resume(error, result, shell.user_ns)
    return [harmless(line) for line in lines]


def _own(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    written = (frame for frame in frames if not frame.filename.startswith("<"))
    own = [frame for frame in written if not any(map(pathlib.Path(frame.filename).is_relative_to, LIBRARIES))]
    return own[-MAX_FRAMES:]


def _how_to_resume(error: BaseException, result: Any, variables: dict[str, Any]) -> list[str]:
    """A saved notebook outlasts its kernel, and `last_result` is then None. So the line names the run as well."""
    if result is None:
        return []
    run_id = result.run_id
    for name, value in reversed(variables.items()):
        if not name.startswith("_") and isinstance(value, Node) and getattr(value, "last_result", None) is result:
            line = f"{name}.run(resume={name}.last_result or {run_id!r})"
            return [f"\nWhat is done is kept. To go on:\n    {line}"]
    if isinstance(error, RunError):
        return ["\nWhat is done is kept. To go on, import sys and run it again with:\n    resume=sys.last_value.result"]
    return []
