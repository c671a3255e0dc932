"""A document's text, cut into passages that the embedding model can take whole."""

from __future__ import annotations

import io
import unicodedata
import zipfile
from dataclasses import dataclass
from pathlib import Path

from microcrew.records import pdf
from microcrew.records.errors import GraphError, ToolError, describe, require
from microcrew.toolkits.charsets import codec_of_page, decode
from microcrew.toolkits.embedding import MAX_TOKENS, Embedder
from microcrew.toolkits.html_text import html_text

TO_CONVERT = (".doc", ".odt", ".rtf")  # documents that are named as skipped, where other files are passed over
SUFFIXES = (".txt", ".md", ".markdown", ".rst", ".html", ".htm", ".pdf", ".docx", *TO_CONVERT)
MAX_BYTES = 100_000_000
OVERLAP = 32  # tokens, so that a sentence at a cut is whole in one passage
MAX_CHARACTERS_A_TOKEN = 8  # the tokenizer makes one token of a run of unknown letters, however long


@dataclass(frozen=True)
class Passage:
    """A piece of a document. `path` is from the searched folder. `page` counts from 1, and only a PDF has pages."""

    path: str
    page: int | None
    text: str

    @property
    def source(self) -> str:
        return self.path if self.page is None else f"{self.path}, page {self.page}"

    def __str__(self) -> str:
        return f"[{self.source}]\n{self.text}"


def read_passages(root: Path, path: str, embedder: Embedder) -> tuple[list[Passage], str]:
    """A file's passages, and a sentence on what of it could not be read, if anything."""
    try:
        pages = _pages(root / path, path)
    except (ToolError, GraphError) as error:
        return [], str(error)

    def size(text: str) -> int:
        return max(len(embedder.tokens(text)), len(text) // MAX_CHARACTERS_A_TOKEN)

    splitter = require("semantic_text_splitter", "documents").TextSplitter.from_callback(size, MAX_TOKENS, OVERLAP)
    passages = [
        Passage(path, number, piece)
        for number, text in pages.items()
        for piece in splitter.chunks(unicodedata.normalize("NFC", text))
    ]
    blank = [str(number) for number, text in pages.items() if number and not text]
    if not blank:
        return passages, ""
    where = f" on page {', '.join(blank[:20])}" if passages else ""
    return passages, f"{path} has no text{where}. If it is a scan, run OCR on it."


def _pages(file: Path, name: str) -> dict[int | None, str]:
    suffix = file.suffix.lower()
    if suffix in TO_CONVERT:
        raise ToolError(f"{name} is in a format that is not read. Save it as .docx or as a PDF.")
    _check_size(file.stat().st_size, name)
    data = file.read_bytes()
    if suffix == ".pdf":
        return dict(enumerate(pdf.page_texts(data, name), 1))
    if suffix == ".docx":
        return {None: _word_text(data, name)}
    if suffix in (".html", ".htm"):
        return {None: html_text(_text(data, codec_of_page(data), name))}
    return {None: _text(data, None, name)}


def _text(data: bytes, codec: str | None, name: str) -> str:
    problem = f"{name} is not text in the encoding {codec or 'UTF-8'}. Save it as UTF-8."
    try:
        text = decode(data, codec, errors="strict")
    except UnicodeError:
        raise ToolError(problem) from None
    if "\0" in text:
        raise ToolError(problem)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _word_text(data: bytes, name: str) -> str:
    mammoth = require("mammoth", "documents")
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _check_size(sum(member.file_size for member in archive.infolist()), name)
        return html_text(mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda _: []).value)
    except ToolError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the library
        raise ToolError(
            f"{name} is damaged, or locked with a password ({describe(error)}). Save it again without one."
        ) from None


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ToolError(f"{name} holds {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it.")
