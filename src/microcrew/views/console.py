"""A run as lines of text. Each line names its node, so the log reads well when many run at once."""

from __future__ import annotations

import json
import math
import os
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import TextIO

from microcrew.records import events
from microcrew.records.calls import Path, address, label
from microcrew.records.codec import as_text, clip
from microcrew.records.sketch import Sketch
from microcrew.records.usage import Usage
from microcrew.views import in_notebook
from microcrew.views.progress import Address, walk
from microcrew.views.words import cost, count, dotted, duration, harmless, one_line, tokens, trouble

MAX_OUTPUT = 2000  # characters of an output
SMALL_MAP, FIRST_ITEMS = 10, 2  # of a larger map, only the first items are shown line by line
QUIET_SECONDS = 5  # between two lines about the same kind of trouble in the other items
RESET, BOLD, DIM = "\x1b[0m", "\x1b[1m", "\x1b[2m"
RED, GREEN, YELLOW, BLUE, MAGENTA, CYAN = (f"\x1b[{code}m" for code in range(31, 37))
ENDINGS = {"done": ("✓", GREEN), "failed": ("✗", RED), "skipped": ("-", DIM)}
PLAIN_MARKS = str.maketrans(
    {"▸": ">", "✓": "+", "✗": "x", "↻": "=", "→": "->", "←": "<-", "│": "|", "·": "-", "…": "..."}
)


@dataclass
class _LargeMap:
    items: int
    members: int
    ended: int = 0  # members, over all items
    failed: int = 0


def _works(node: Sketch) -> bool:
    """Whether a node counts in "n of m": it does work of its own, rather than hold others."""
    return not node.members and node.kind != "meta"


class Console:
    """A listener that writes one run at a time to a stream, by default `sys.stdout`."""

    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream = stream or sys.stdout
        self._encoding = getattr(stream, "encoding", None) or "utf-8"
        terminal = stream is not None and stream.isatty() and os.environ.get("TERM") != "dumb"
        wanted = terminal or os.environ.get("FORCE_COLOR") or (stream is sys.stdout and in_notebook())
        self._coloured = bool(wanted) and not os.environ.get("NO_COLOR")
        if self._coloured and sys.platform == "win32":
            from colorama import just_fix_windows_console

            just_fix_windows_console()
        self._begin(Sketch("", "crew"))

    def _begin(self, graph: Sketch) -> None:
        self._nodes = dict(walk(graph))
        self._total = sum(map(_works, self._nodes.values()))
        self._numbers: dict[Address, int] = {}
        self._maps: dict[Path, _LargeMap] = {}
        self._last_trouble: dict[str, float] = {}
        self._saved: dict[Path, Usage] = {}
        self._reused = 0

    def __call__(self, event: events.Event) -> None:
        if isinstance(event, events.TextDelta):
            return
        self._note(event)
        hidden = any(event.path[:n] in self._maps and int(item) >= FIRST_ITEMS for n, item in enumerate(event.path))
        if not hidden or self._due(event):
            self._show(event)
        if isinstance(event, events.NodeFinished) and (large := self._maps.get(event.path[:-2])):
            large.ended, large.failed = large.ended + 1, large.failed + (event.status == "failed")
            items, rest = divmod(large.ended, large.members)
            if not rest and (items % math.ceil(large.items / 10) == 0 or items == large.items):
                failed = f"{large.failed:,} failed" * bool(large.failed)
                self._say("…", CYAN, event.path[:-2], dotted(f"{items:,} of {large.items:,} items", failed))

    def _note(self, event: events.Event) -> None:
        """Keep the counts, whether or not the event is shown."""
        match event:
            case events.RunStarted():
                self._begin(event.graph)
            case events.Planned():
                self._nodes |= walk(Sketch("", "meta", members=(event.graph,)), address(event.path))
                self._total = sum(map(_works, self._nodes.values()))
            case events.NodeStarted() | events.NodeFinished():
                if (node := self._nodes.get(address(event.path))) and _works(node):
                    self._numbers.setdefault(address(event.path), len(self._numbers) + 1)
            case events.MapStarted() if event.items > SMALL_MAP:
                node = self._nodes.get(address(event.path))  # a map inside a tool is not in the graph
                self._maps[event.path] = _LargeMap(event.items, len(node.members) if node else sys.maxsize)
            case events.ModelFinished(reused=True):
                self._reused += 1
                for path in ((), event.path):
                    self._saved[path] = self._saved.get(path, Usage()) + event.reply.usage
            case events.ToolFinished(reused=True) | events.StepFinished(reused=True):
                self._reused += 1

    def _due(self, event: events.Event) -> bool:
        """Whether an event in an item that is not shown deserves a line all the same."""
        if not (trouble(event) or (isinstance(event, events.NodeFinished) and event.status == "failed")):
            return False
        if due := event.time >= self._last_trouble.get(event.kind, 0) + QUIET_SECONDS:
            self._last_trouble[event.kind] = event.time
        return due

    def _show(self, event: events.Event) -> None:
        path, node = event.path, self._nodes.get(address(event.path))
        match event:
            case events.RunStarted() if self._total > 1:
                self._say("▸", CYAN, (event.graph.name,), f"{self._total:,} nodes · run {event.run_id}")
            case events.NodeStarted() | events.NodeFinished(status="done") if node and node.kind == "crew":
                pass  # its members' lines name it
            case events.NodeStarted():
                number = self._numbers.get(address(path))
                place = f"{number} of {self._total}" if number and self._total > 1 else node.note if node else ""
                self._say("▸", CYAN, path, dotted("started", place))
            case events.ModelFinished(reused=False, reply=reply):
                if thought := reply.message.reasoning or (reply.message.content if reply.message.tool_calls else ""):
                    self._say("·", MAGENTA, path, f"thinks: {one_line(thought)}")
                if reply.problem:
                    self._say("!", YELLOW, path, f"gave an unusable reply: {one_line(reply.problem)}")
            case events.ToolStarted():
                values = {key: json.dumps(value, ensure_ascii=False) for key, value in event.arguments.items()}
                arguments = ", ".join(f"{key}={one_line(value, 60)}" for key, value in values.items())
                self._say("→", BLUE, path, one_line(f"{event.name}({arguments})"))
            case events.ToolFinished():
                result = f"{event.name}{' (reused)' * event.reused}: {one_line(event.result)}"
                self._say("←", RED if event.failed else BLUE, path, result)
            case events.RoundFinished():
                self._say("↻", CYAN, path, f"round {event.round} ended{', condition met' * event.satisfied}")
            case events.MapStarted():
                shown = f"showing the first {FIRST_ITEMS}" * (path in self._maps)
                self._say("…", CYAN, path, dotted(count(event.items, "item"), shown))
            case events.Asked():
                self._say("?", YELLOW, path, "needs an approval" if event.question.approval else "has a question")
            case events.Notice():
                self._say("!", YELLOW, (), event.text)
            case events.NodeFinished():
                self._show_node(event, node)
            case events.RunFinished():
                self._show_run(event)
            case _ if text := trouble(event):
                self._say("!", YELLOW, path, one_line(text, 400))

    def _show_node(self, end: events.NodeFinished, node: Sketch | None) -> None:
        mark, colour = ENDINGS.get(end.status, ("!", YELLOW))
        saved = self._saving(end.path)
        if end.status == "skipped":
            self._say(mark, colour, end.path, dotted("skipped", end.error))
        elif end.reused:
            self._say("↻", colour, end.path, dotted("reused", saved))
        else:
            # A group's output and error are its members', and a node that serves as a tool shows as the tool's result.
            own = node and not node.members and not (node.kind == "meta" and end.error)
            body = "" if not own else end.error or ("" if end.output is None else as_text(end.output))
            self._say(mark, colour, end.path, dotted(end.status, duration(end.seconds), tokens(end.usage), saved), body)

    def _show_run(self, end: events.RunFinished) -> None:
        if self._total == 1 and len(self._nodes) == 1 and end.status == "done":
            return  # the one node's line has said it all
        reused = f"{count(self._reused, 'call')} reused" * bool(self._reused)
        facts = dotted(cost(end), reused, self._saving(()))
        body = one_line(end.error, 300) or "\n".join(f"{question.id}: {question.text}" for question in end.questions)
        self._say(*ENDINGS.get(end.status, ("!", YELLOW)), (f"Run {end.status}",), facts, body)

    def _saving(self, path: Path) -> str:
        saved = self._saved.pop(path, None)
        if saved is None:
            return ""
        return f"saved {count(saved.requests, 'request') if saved.total_tokens is None else tokens(saved)}"

    def _say(self, mark: str, colour: str, path: Path, text: str, body: str = "") -> None:
        def paint(style: str, words: str) -> str:
            words = harmless(words).replace("\n", "\\n")
            return f"{style}{words}{RESET}" if self._coloured else words

        name = f"{paint(colour + BOLD, label(path))}  " if path else ""
        lines = [f"{paint(colour, mark)} {name}{paint('', text)}"]
        body = harmless(clip(body.strip("\n"), MAX_OUTPUT))
        lines += [f"  {paint(colour, '│')} {line}" for line in body.splitlines()]
        out = "\n".join(lines) + "\n"
        if not self._encoding.lower().startswith("utf"):
            out = out.translate(PLAIN_MARKS).encode(self._encoding, "replace").decode(self._encoding)
        with suppress(BrokenPipeError):  # as in `python crew.py | head`
            print(out, end="", file=self._stream, flush=True)
