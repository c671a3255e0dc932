"""Keeping a page small: a long text or an attachment stands on it once, and is linked to from then on."""

from __future__ import annotations

from bisect import bisect_left
from typing import NamedTuple

from microcrew.records.attachment import MAX_BYTES, Attachment
from microcrew.records.values import clip

MIN_REPEAT = 1000  # characters; a shorter passage is shown again
SAMPLE = 200  # a repeat is found by a piece of this length, and shown up to the end of it
MAX_TEXT, MAX_PAGE = 500_000, 3_000_000  # characters
EXCERPT = 400  # of each text, once the page is full


class Passage(NamedTuple):
    """Text to show, and then how many characters are as in the earlier text of number `source`."""

    text: str
    repeated: int = 0
    source: int = 0


class Seen:
    """What a page has shown so far."""

    def __init__(self) -> None:
        self._texts: list[str] = []
        self._first: dict[str, tuple[int, int]] = {}  # each sample's text and position
        self._last: dict[str, tuple[int, int]] = {}
        self._characters = self._bytes = 0
        self._attachments: set[Attachment] = set()

    def text(self, text: str) -> tuple[int, list[Passage]]:
        """The text's number, and its passages."""
        number = len(self._texts)
        full = self._characters > MAX_PAGE
        text = clip(text, EXCERPT if full else MAX_TEXT)
        self._texts.append(text)
        passages = self._passages(text)
        self._characters += sum(len(passage.text) for passage in passages)
        if len(text) >= MIN_REPEAT:
            for position in range(0, len(text) - SAMPLE, SAMPLE):
                sample = text[position : position + SAMPLE]
                self._last[sample] = (number, position)
                self._first.setdefault(sample, (number, position))
        return number, passages

    def attachment(self, attachment: Attachment) -> str:
        """Whether it is to be embedded `here`, stands `above`, or has `no room`."""
        if attachment in self._attachments:
            return "above"
        if self._bytes + len(attachment.data) > MAX_BYTES:
            return "no room"
        self._bytes += len(attachment.data)
        self._attachments.add(attachment)
        return "here"

    def _passages(self, text: str) -> list[Passage]:
        passages = []
        shown = position = 0
        while position + MIN_REPEAT <= len(text):
            sample = text[position : position + SAMPLE]
            if sample not in self._first:
                position += 1
                continue
            # The first place has the text itself. The last has most, where each prompt adds to the one before.
            places = (self._first[sample], self._last[sample])
            lengths = [_in_common(text, position, self._texts[number], start) for number, start in places]
            length = max(lengths)
            if length >= MIN_REPEAT:
                source, _ = places[lengths.index(length)]
                passages.append(Passage(text[shown : position + SAMPLE], length - SAMPLE, source))
                shown = position + length
            position += length
        return [*passages, Passage(text[shown:])]


def _in_common(text: str, position: int, other: str, start: int) -> int:
    """How many characters two texts have in common from those places on."""
    lengths = range(1, len(other) - start + 1)
    return bisect_left(lengths, True, key=lambda length: not text.startswith(other[start : start + length], position))
