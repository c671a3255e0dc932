"""All the text of an HTML mail or document, with a line for each paragraph or row."""

from __future__ import annotations

import re
from html.parser import HTMLParser

UNSEEN = {"script", "style", "title", "template"}
BLOCK = re.compile(r"p|div|br|hr|h[1-6]|li|d[dt]|tr|table|pre|blockquote|section|article|aside|header|footer|nav")
CELLS = {"td", "th"}


def html_text(html: str) -> str:
    reader = _Reader()
    reader.feed(html)
    reader.close()
    lines = (" ".join(line.split()).strip("| ") for line in "".join(reader.pieces).split("\n"))
    return "\n".join(line for line in lines if line)


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.unseen = False
        self.keeps_lines = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._mark(tag, opens=True)
        if tag in CELLS:
            self.pieces.append(" | ")

    def handle_endtag(self, tag: str) -> None:
        self._mark(tag, opens=False)

    def handle_data(self, data: str) -> None:
        if not self.unseen:
            self.pieces.append(data if self.keeps_lines else data.replace("\n", " "))

    def _mark(self, tag: str, opens: bool) -> None:
        if tag in UNSEEN:
            self.unseen = opens
        if tag == "pre":
            self.keeps_lines = opens
        if BLOCK.fullmatch(tag):
            self.pieces.append("\n")
