"""All the text of an HTML mail or document, with a line for each paragraph or row."""

from __future__ import annotations

import re
from html.parser import HTMLParser

UNSEEN = {"script", "style", "title", "template"}
BLOCK = re.compile(r"p|div|br|hr|h[1-6]|li|d[dt]|table|pre|blockquote|section|article|aside|header|footer|nav")
NEXT_CELL, NEXT_ROW = "\x1f", "\x1e"  # marks in the text while it is read


def html_text(html: str) -> str:
    reader = _Reader()
    reader.feed(html)
    reader.close()
    # A cell often holds a paragraph, whose breaks must not cut the row.
    rows = "".join(reader.pieces).split(NEXT_ROW)
    text = "\n".join(" | ".join(cell.strip() for cell in row.split(NEXT_CELL)) for row in rows)
    lines = (" ".join(line.split()) for line in text.split("\n"))
    return "\n".join(line for line in lines if line.strip("| "))


class _Reader(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.pieces: list[str] = []
        self.unseen = False
        self.keeps_lines = False
        self.row_has_cell = False

    def handle_starttag(self, tag: str, attrs: object) -> None:
        self._mark(tag, opens=True)
        if tag in ("td", "th"):
            if self.row_has_cell:
                self.pieces.append(NEXT_CELL)
            self.row_has_cell = True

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
        if tag == "tr":
            self.row_has_cell = False
            self.pieces.append(NEXT_ROW)
        if BLOCK.fullmatch(tag):
            self.pieces.append("\n")
