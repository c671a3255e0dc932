"""Writing the console's lines to a stream: in colour and with a bar where it can, and in what it can encode."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import TextIO

from microcrew.records.calls import Path, label
from microcrew.records.values import clip
from microcrew.views.asking import in_notebook, open_question
from microcrew.views.bar import Bar
from microcrew.views.words import harmless, one_line

MAX_OUTPUT = 2000  # characters of an output
PAUSE = 0.1  # the least time between two drawings of a bar
BAR_WIDTH = 12

# ANSI codes. Only marks are coloured, since no colour can be read on every background.
RED, GREEN, YELLOW, MAGENTA, CYAN, BOLD = 31, 32, 33, 35, 36, 1
COLOURS = {"✓": GREEN, "✗": RED, "!": YELLOW, "?": YELLOW, "·": MAGENTA}
ERASE_LINE, NO_WRAP, WRAP = "\r\x1b[K", "\x1b[?7l", "\x1b[?7h"
PLAIN_MARKS = str.maketrans("▸✓✗↻│·█░", ">+x=|-#.") | str.maketrans({"→": "->", "←": "<-", "…": "..."})


class Terminal:
    """`interactive` says whether a line can be redrawn."""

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

    def say(self, mark: str, path: Path, text: str, body: str = "") -> None:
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
        self.write(f"{ERASE_LINE}{NO_WRAP}{self._bar}{WRAP}")  # a line that wrapped could not be erased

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
