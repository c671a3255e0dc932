"""Showing a reply's text as it arrives, while holding back whatever may be reasoning or a call."""

from __future__ import annotations

import re
from collections.abc import Callable

from microcrew.models.markup import BEGINNING
from microcrew.models.reading import thinking_tags
from microcrew.records.values import valid_unicode

_NOT_FOR_SHOW = re.compile(rf"\s*(?:{BEGINNING}|<tool_response>|</think>|<\|(?:end|return|call|start)\|>)")
# What may yet become a tag, or a character.
_UNFINISHED = re.compile(r"(?<!\s)\s*(?:<[\w/|｜:=]{0,18}|<invoke [a-z]*|\[[A-Z_]*|[\ud800-\udbff])?\Z")
_CHANNELS = dict.fromkeys(("<|channel|>", "<|start|>", "to=functions."), "final<|message|>")


class Deltas:
    """Nothing is shown until `after` has come. What was held back for no reason is shown by `finish`."""

    def __init__(self, show: Callable[[str], None], has_tools: bool, after: str = "", think_tag: str = "") -> None:
        self._show, self._has_tools, self._first_after = show, has_tools, after
        self._hidden = thinking_tags(think_tag) | _CHANNELS  # how a hidden part opens, and how it ends
        self.restart()

    def restart(self) -> None:
        """The reply begins again."""
        self._held, self._after, self._stopped = "", self._first_after, False
        self._shown: list[str] = []

    def feed(self, text: str) -> None:
        if self._stopped:
            return
        self._held += text
        if not self._shown and not self._answer_has_begun():
            return
        tag = _NOT_FOR_SHOW.search(self._held)
        self._stopped = bool(tag)
        end = tag or _UNFINISHED.search(self._held)
        if end and end.start():
            self._shown.append(valid_unicode(self._held[: end.start()]))
            self._held = self._held[end.start() :]
            self._show(self._shown[-1])

    def _answer_has_begun(self) -> bool:
        """Drops what comes before the answer."""
        while True:
            if self._after and self._after not in self._held:
                self._held = self._held[-len(self._after) :]
                return False
            if self._after:
                self._held = self._held.partition(self._after)[2]
            self._held = self._held.lstrip()
            self._after = next((end for opening, end in self._hidden.items() if self._held.startswith(opening)), "")
            if not self._after:
                break
        if any(opening.startswith(self._held) for opening in self._hidden):
            return False
        self._stopped = self._has_tools and self._held.startswith(("{", "[", "`"))
        return not self._stopped

    def finish(self, content: str) -> None:
        shown = "".join(self._shown)
        if content != shown and (content.startswith(shown) or "</think>" in self._held):
            self._show(content.removeprefix(shown))
