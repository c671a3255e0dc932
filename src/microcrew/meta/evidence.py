"""What the work on a goal has shown. The Judge's word is taken only as far as this bears it out."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from microcrew._core.trace import ToolRecord
from microcrew.errors import ToolError
from microcrew.meta import sandbox
from microcrew.toolkits import Files
from microcrew.tools import Tool, tool

_FILE = re.compile(r"(?<![\w/.:@-])[\w./-]+\.(?:csv|html?|json|log|md|py|tsv|txt|xml|ya?ml)\b")
_NUMBER = re.compile(r"\d{1,3}(?:,\d{3})+(?:\.\d+)?|\d+(?:\.\d+)?")


@tool
def calculate(expression: str) -> Any:
    """Work out any sum exactly, from a Python expression."""
    imports = "import math\nfrom math import factorial, sqrt"
    code = f'{imports}\ndef value():\n    "The sum."\n    return ({expression.replace("^", "**")})'
    return next(sandbox.steps(sandbox.read_source(code), {}, seconds=5, max_bytes=128_000_000))


def read_back(goal: str, calls: Iterable[ToolRecord], tools: Iterable[Tool]) -> dict[str, str | None]:
    """The text of each file that was written, and None for each that the goal names and that is not there."""
    written = [str(call.arguments.get("path")) for call in calls if call.name == "write_file" and not call.failed]
    found: dict[str, str | None] = {}
    for kit in {kit for one in tools if isinstance(kit := getattr(one.fn, "__self__", None), Files)}:
        for name in [*written, *_FILE.findall(goal)]:
            try:
                if name in written or not kit._folder.find(name).is_file():
                    found[name] = kit._folder.read(name)[:8000]
            except ToolError:
                found[name] = None
    return found


@dataclass
class Evidence:
    goal: str
    results: list[str] = field(default_factory=list)  # Of the calls that fetched something or worked it out.
    files: dict[str, str | None] = field(default_factory=dict)

    def unchecked(self, answer: str) -> list[str]:
        """What is left to the model's word."""
        doubts = [f"{name} is not there" for name, text in self.files.items() if text is None]
        if not (self.results or self.files):
            doubts.append("no tool confirmed the answer")
        elif numbers := _numbers(answer) - _numbers(self._known):
            doubts.append(f"no tool gave the figure {max(numbers)}")
        return doubts + [
            f"no tool gave what {name} holds"
            for name, text in self.files.items()
            if text is not None and not self._bears_out(text)
        ]

    def with_figures(self, answer: str, said: str) -> str:
        """An answer that has dropped every figure which the last worker got from a tool gets that worker's words."""
        figures = (_numbers(said) & _numbers(self._known)) - _numbers(self.goal)
        return f"{answer} {said}" if figures and not figures & _numbers(answer) else answer

    @property
    def _known(self) -> str:
        return "\n".join([self.goal, *self.results])

    def _bears_out(self, text: str) -> bool:
        """Its figures and most of its words are known. If anything was fetched, it is more than the goal's words."""
        words = _words(text)
        is_known = _numbers(text) <= _numbers(self._known) and 2 * len(words & _words(self._known)) > len(words)
        return is_known and not (self.results and words <= _words(self.goal))


def _numbers(text: str) -> set[Decimal]:
    return {Decimal(number.replace(",", "")) for number in _NUMBER.findall(text)}


def _words(text: str) -> set[str | Decimal]:
    return {*re.findall(r"[^\W\d]+", text.casefold()), *_numbers(text)}
