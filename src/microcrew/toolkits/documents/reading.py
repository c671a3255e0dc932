"""A document's text, cut into passages that the embedding model can take whole."""

from __future__ import annotations

import io
import os
import time
import unicodedata
import zipfile
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from microcrew import _attachments
from microcrew.errors import ConfigError, GraphError, ToolError, describe, require
from microcrew.toolkits.embedding import MAX_TOKENS, Embedder
from microcrew.toolkits.files import Folder
from microcrew.toolkits.text import codec_of_page, decode, html_text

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
        return dict(enumerate(_attachments.pdf_page_texts(data, name), 1))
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


# `Listing`: the documents in a folder at one moment, and whether they have changed since.

LARGE = 500  # files, above which a look at every one would be most of a search's time
TRUSTED = 10  # times as long as it took to make, the listing of a large folder is used again
MAX_TRUST = 2.0  # seconds

Stamp = tuple[int, int, int]


class Listing:
    """`stamps` has, by path from the root, a value for each document that changes when the file does."""

    def __init__(self, folder: Folder) -> None:
        started = time.monotonic()
        self.folder = folder
        self.stamps: dict[str, Stamp] = {}
        self.problems: list[str] = []
        self._folder_stamps: dict[str, Stamp | None] = {}
        try:
            self._add("")
        except OSError as error:
            raise ConfigError(f"Can't read the folder {folder.root}: {error.strerror}. Check the path.") from None
        now = time.monotonic()
        self._trusted_until = now + min(TRUSTED * (now - started), MAX_TRUST)

    def is_recent(self) -> bool:
        """Whether a large folder was listed a moment ago, and no file has come or gone since."""
        if len(self.stamps) <= LARGE or time.monotonic() > self._trusted_until:
            return False
        return all(self._stamp_now(path) == stamp for path, stamp in self._folder_stamps.items())

    def has_changed(self, paths: Iterable[str]) -> bool:
        return any(self._stamp_now(path) != self.stamps.get(path) for path in paths)

    def _add(self, prefix: str) -> None:
        self._folder_stamps[prefix] = self._stamp_now(prefix)
        for entry in list(os.scandir(self.folder.root / prefix)):
            path = prefix + entry.name
            if entry.name.startswith((".", "~$")):  # Word keeps ~$name beside a document that is open
                continue
            if entry.is_symlink() and not self.folder.holds(Path(entry.path)):
                continue
            try:
                if entry.is_dir(follow_symlinks=False):
                    self._add(f"{path}/")
                elif entry.name.lower().endswith(SUFFIXES) and entry.is_file():
                    self.stamps[path] = _stamp(entry.stat())
            except OSError as error:
                self.problems.append(f"{path} can't be read: {error.strerror}.")

    def _stamp_now(self, path: str) -> Stamp | None:
        try:
            return _stamp(os.stat(os.path.join(self.folder.root, path)))
        except OSError:
            return None


def _stamp(status: os.stat_result) -> Stamp:
    """A copy may keep another file's size and time of writing, but not its ctime."""
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns
