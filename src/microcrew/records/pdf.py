"""A PDF's pages, as text or as pictures."""

from __future__ import annotations

import io
import re
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from microcrew.records.errors import GraphError, require

LONGEST_SIDE = 1568  # pixels of a page's picture; services shrink what is larger
LINE_END_HYPHEN = re.compile("[\x02\ufffe]")  # as PDFium marks it

# PDFium is not thread-safe, even on different files. So all that it opens is also closed under this lock.
_pdfium_lock = threading.Lock()


def page_count(data: bytes, name: str = "The PDF") -> int:
    """How many pages a PDF has. Here and below, a damaged or locked one is a `GraphError` that gives its `name`."""
    with _opened(data, name) as document:
        return len(document)


def page_texts(data: bytes, name: str = "The PDF") -> list[str]:
    """The text of each page. A page that has none, such as a scan, gives an empty string."""
    with _opened(data, name) as document:
        return [_text(document, index) for index in range(len(document))]


def page_image(data: bytes, number: int, name: str = "The PDF") -> bytes:
    """One page as a PNG. The first page has the number 1."""
    require("PIL", "documents")
    png = io.BytesIO()
    with _opened(data, name) as document, closing(document[number - 1]) as page:
        scale = LONGEST_SIDE / max(page.get_size())
        with closing(page.render(scale=scale)) as bitmap:
            bitmap.to_pil().save(png, "PNG")
    return png.getvalue()


@contextmanager
def _opened(data: bytes, name: str) -> Iterator[Any]:
    pdfium = require("pypdfium2", "documents")
    with _pdfium_lock:
        try:
            with closing(pdfium.PdfDocument(data)) as document:
                document.init_forms()
                yield document
        except pdfium.PdfiumError as error:
            if error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY):
                raise GraphError(f"{name} is locked with a password. Save a copy without one.") from None
            raise GraphError(f"{name} is damaged, and can't be read as a PDF. Save or download it again.") from None


def _text(document: Any, index: int) -> str:
    if document.formenv:
        with closing(document[index]) as page:
            page.flatten()  # which makes what was typed into a form part of the page, in memory
    with closing(document[index]) as page, closing(page.get_textpage()) as text_page:
        text: str = text_page.get_text_bounded()
    return LINE_END_HYPHEN.sub(_hyphen, text).replace("\r\n", "\n").strip()


def _hyphen(found: re.Match[str]) -> str:
    """One before a small letter only broke a word. Any other belongs to a name or a code."""
    following = found.string[found.end() : found.end() + 1]
    return "" if following.islower() else "-"
