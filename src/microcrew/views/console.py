"""A run as lines of text. Each line names its node, so the log reads well when many run at once."""

from __future__ import annotations

import json
import math
import os
import sys
from contextlib import suppress
from typing import TextIO

from microcrew import events
from microcrew._messages import NodePath, Outline, Usage, address, label
from microcrew._sync import in_notebook
from microcrew._values import clip
from microcrew.views import words
from microcrew.views.asking import open_question
from microcrew.views.progress import Address, Bar, Progress, is_for_summary, walk
from microcrew.views.words import count, dotted, duration, harmless, one_line, spent, trouble

SMALL_MAP = 10  # A map of more items shows as a bar.
MAX_FAILURES = 5  # So many failures of such a map get a line each.
QUIET_SECONDS = 5  # The least time between two lines about the same kind of trouble in such a map.
BATCH_QUIET_SECONDS = (30, 1800)  # The least and the most between two lines about a batch that is still at work.
MARKS = {"done": "✓", "failed": "✗", "skipped": "-", "reused": "↻"}


class Console:
    """A listener that writes one run at a time to a stream, by default `sys.stdout`."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._terminal = Terminal(stream)
        self._say = self._terminal.say
        self._reset()

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        bar = next((bar for bar in self._bars.values() if bar.holds(event.path)), None)
        self._count(event)
        if isinstance(event, events.BatchWaiting):
            self._show_batch(event)
        elif bar:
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
        self._say(MARKS.get(words.ending(end), "!"), end.path, facts, said)

    def _reset(self) -> None:
        self.progress = Progress()
        self._nodes: dict[Address, Outline] = {}
        self._total = self._reused = 0
        self._numbers: dict[Address, int] = {}
        self._bars: dict[NodePath, Bar] = {}
        self._last_trouble: dict[str, float] = {}
        self._last_batch: dict[tuple[str, int, str], events.BatchWaiting] = {}
        self._saved: dict[NodePath, Usage] = {}

    def _count(self, event: events.Event) -> None:
        if isinstance(event, events.RunStarted):
            self._reset()
        self.progress.add(event)
        match event:
            case events.RunStarted() | events.Planned():
                self._nodes = dict(walk(self.progress.graph))
                self._total = sum(map(_works, self._nodes.values()))
            case events.NodeStarted() | events.NodeFinished():
                place = address(event.path)
                if place in self._nodes and _works(self._nodes[place]):
                    self._numbers.setdefault(place, len(self._numbers) + 1)
            case events.ModelFinished() | events.ToolFinished() | events.StepFinished():
                self._reused += event.reused

    def _show_batch(self, event: events.BatchWaiting) -> None:
        """A batch can take a day, so it gets a line only when its state is new or its age has doubled."""
        if last := self._last_batch.get((event.model, event.wave, event.state)):
            least, most = BATCH_QUIET_SECONDS
            if event.seconds - last.seconds < min(max(least, last.seconds), most):
                return
        advice = "" if self._last_batch else "Ctrl-C is safe: the batch goes on, and a resume waits for the same one."
        self._last_batch[event.model, event.wave, event.state] = event
        self._say("…", (), words.batch_progress(event), advice)

    def _show_in_map(self, event: events.Event, bar: Bar) -> None:
        bar.add(event)
        if isinstance(event, events.ItemFinished):
            if event.status == "failed" and event.path[:-1] == bar.path and bar.counts["failed"] <= MAX_FAILURES:
                self._say("✗", event.path, dotted(words.item_name(event.item), "failed"), one_line(event.error, 400))
        elif isinstance(event, events.Asked):
            self._terminal.erase_bar()
            if event.question.in_doubt:
                self._show(event)
            return
        elif isinstance(event, events.Notice) or trouble(event):
            quiet_until = self._last_trouble.get(event.kind, 0) + QUIET_SECONDS
            if event.time >= quiet_until:
                self._last_trouble[event.kind] = event.time
                self._show(event)
        self.show_bar(bar, event)

    def _show(self, event: events.Event) -> None:
        path = event.path[:-1] if is_for_summary(event) else event.path
        node = self._nodes.get(address(path))
        match event:
            case events.RunStarted() if self._total > 1:
                self._say("▸", (event.graph.name,), f"{self._total:,} nodes · run {event.run_id}")
            case events.NodeStarted() | events.NodeFinished(status="done") if node and node.kind == "crew":
                pass  # Its members' lines name it.
            case events.NodeStarted():
                self._say("▸", path, dotted("started", self._place(path, node)))
            case events.ModelFinished(reused=True):
                self._saved[path] = self._saved.get(path, Usage()) + event.reply.usage
            case events.ModelFinished(reply=reply) if is_for_summary(event):
                self._say("·", path, dotted(f"summarises: {one_line(reply.message.content)}", spent(reply.usage)))
            case events.ModelFinished(reply=reply):
                thought = reply.message.reasoning or (reply.message.content if reply.message.tool_calls else "")
                if thought:
                    self._say("·", path, f"thinks: {one_line(thought)}")
                if reply.problem:
                    self._say("!", path, f"gave an unusable reply: {one_line(reply.problem)}")
            case events.ToolStarted():
                values = {key: json.dumps(value, ensure_ascii=False) for key, value in event.arguments.items()}
                arguments = ", ".join(f"{key}={one_line(value, 60)}" for key, value in values.items())
                edited = "edited to " if self.progress[address(path)].calling[path, event.call_id] > 1 else ""
                self._say("→", path, one_line(f"{edited}{event.name}({arguments})"))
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
            case events.Asked() if event.question.in_doubt:
                self._say("?", path, f"has a call in doubt: {event.question.tool} may have happened already")
            case events.Asked():
                self._say("?", path, "needs an approval" if event.question.approval else "has a question")
            case events.Notice():
                self._say("!", path, event.text)
            case events.NodeFinished():
                self._show_node(event, node)
            case events.RunFinished():
                self._show_run(event)
            case _ if trouble(event):
                self._say("!", path, one_line(trouble(event), 400))

    def _place(self, path: NodePath, node: Outline | None) -> str:
        number = self._numbers.get(address(path))
        if number and self._total > 1:
            return f"{number} of {self._total}"
        return node.note if node else ""

    def _show_node(self, end: events.NodeFinished, node: Outline | None) -> None:
        status = words.ending(end)
        mark = MARKS.get(status, "!")
        saved = words.saving(self._saved.pop(end.path, Usage()))
        if bar := self._bars.pop(end.path, None):
            bar.finish(end)
            self.show_bar(bar, end)
            self._say(mark, end.path, dotted(status, bar.caption))
        elif status in ("skipped", "reused"):
            self._say(mark, end.path, dotted(status, end.error, saved))
        else:
            unmet = "condition not met" if end.cut_short and node and node.kind == "loop" else ""
            facts = dotted(status, unmet, duration(end.seconds), spent(end.usage), saved)
            # A group's output and error are its members', and a node that serves as a tool shows as the tool's result.
            is_own = node and not node.members and not (node.kind == "meta" and end.error)
            self.show_ending(end, facts, words.outcome(end) if is_own else "")

    def _show_run(self, end: events.RunFinished) -> None:
        self._terminal.erase_bar()
        if self._total == 1 and len(self._nodes) == 1 and end.status == "done":
            return  # The one node's line has said it all.
        reused = f"{count(self._reused, 'call')} reused" if self._reused else ""
        facts = dotted(self.progress.cut_short, words.totals(end), reused)
        questions = "\n".join(f"{question.id}: {question.text}" for question in end.questions)
        mark = "!" if end.status == "done" and self.progress.cut_short else MARKS.get(end.status, "!")
        self._say(mark, (f"Run {end.status}",), facts, one_line(end.error, 300) or questions)


def _works(node: Outline) -> bool:
    """Whether a node counts in "n of m": it does work of its own, rather than hold others."""
    return not node.members and node.kind != "meta"


MAX_OUTPUT = 2000  # So many characters of an output are shown.
PAUSE = 0.1  # The least time between two drawings of a bar.
BAR_WIDTH = 12

# ANSI codes. Only marks are coloured, since no colour can be read on every background.
RED, GREEN, YELLOW, MAGENTA, CYAN, BOLD = 31, 32, 33, 35, 36, 1
COLOURS = {"✓": GREEN, "✗": RED, "!": YELLOW, "?": YELLOW, "·": MAGENTA}
ERASE_LINE, NO_WRAP, WRAP = "\r\x1b[K", "\x1b[?7l", "\x1b[?7h"
PLAIN_MARKS = str.maketrans("▸✓✗↻│·█░", ">+x=|-#.") | str.maketrans({"→": "->", "←": "<-", "…": "..."})


class Terminal:
    """Writes lines to a stream, in what that can encode. It is `interactive` if a line can be redrawn."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream = stream or sys.stdout
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        self.interactive = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        wanted = self.interactive or os.environ.get("FORCE_COLOR") or (stream is sys.stdout and in_notebook())
        self._coloured = bool(wanted) and not os.environ.get("NO_COLOR")
        self._bar = ""  # the last line on the screen
        self._drawn_at = 0.0
        if sys.platform == "win32":
            from colorama import just_fix_windows_console

            just_fix_windows_console()

    def say(self, mark: str, path: NodePath, text: str, body: str = "") -> None:
        colour = COLOURS.get(mark, CYAN)
        name = f"{self._paint(BOLD, _on_one_line(label(path)))}  " if path else ""
        lines = [f"{self._paint(colour, mark)} {name}{_on_one_line(text)}"]
        for line in harmless(clip(body.strip("\n"), MAX_OUTPUT)).splitlines():
            lines.append(f"  {self._paint(colour, '│')} {line}")
        self.erase_bar()
        self.write("\n".join(lines) + "\n")

    def draw_bar(self, bar: Bar, now: float) -> None:
        if open_question.locked() or (self._bar and now < self._drawn_at + PAUSE):
            return
        filled = BAR_WIDTH * bar.ended // bar.items
        name = self._paint(BOLD, _on_one_line(one_line(label(bar.path), 20)))
        self._bar = f"{self._paint(CYAN, ('█' * filled).ljust(BAR_WIDTH, '░'))} {name}  {bar.caption}"
        self._drawn_at = now
        self.write(f"{ERASE_LINE}{NO_WRAP}{self._bar}{WRAP}")  # A line that wrapped could not be erased.

    def erase_bar(self) -> None:
        if self._bar:
            self._bar = ""
            self.write(ERASE_LINE)

    def _paint(self, code: int, words: str) -> str:
        return f"\x1b[{code}m{words}\x1b[0m" if self._coloured else words

    def write(self, text: str) -> None:
        if not self._encoding.lower().startswith("utf"):
            text = text.translate(PLAIN_MARKS).encode(self._encoding, "replace").decode(self._encoding)
        with suppress(BrokenPipeError):  # as in `python crew.py | head`
            print(text, end="", file=self._stream, flush=True)


def _on_one_line(text: str) -> str:
    return harmless(text).replace("\n", "\\n")
