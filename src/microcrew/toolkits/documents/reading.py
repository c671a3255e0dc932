"""A document's text, cut into passages that the embedding model can take whole."""

from __future__ import annotations

import io
import os
import re
import time
import unicodedata
import zipfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

from microcrew._attachments import check_picture
from microcrew._pages import FIGURE, pdf_pages, picture_text, why_unread
from microcrew.errors import ConfigError, GraphError, ToolError, describe, require
from microcrew.toolkits.embedding import MAX_TOKENS, Embedder
from microcrew.toolkits.files import Folder
from microcrew.toolkits.text import codec_of_page, decode, html_text

OFFICE = (".docx", ".docm", ".doc", ".odt", ".rtf", ".epub", ".xlsx", ".xlsm", ".xls", ".ods", ".pptx", ".ppt", ".odp")
PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp", ".tif", ".tiff", ".bmp")
SUFFIXES = (".txt", ".md", ".markdown", ".rst", ".html", ".htm", ".csv", ".tsv", ".pdf", *OFFICE, *PICTURES)
EMPTY_ROW = re.compile(r"^(\| +)+\|\n(\|( --- \|)+\n)?", re.MULTILINE)  # which anydoc may make a table's header
TABLE = re.compile(r"(?:^[^|\n]*\|.*\n){2,}", re.MULTILINE)
MAX_HEADER_ROWS, MAX_HEADER = 7, 2000  # the second is in characters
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
        pages, unread = _pages(root / path, path)
    except (ToolError, GraphError) as error:
        return [], str(error)

    def size(text: str) -> int:
        return max(len(embedder.tokens(text)), len(text) // MAX_CHARACTERS_A_TOKEN)

    splitter = require("semantic_text_splitter", "documents").TextSplitter.from_callback(size, MAX_TOKENS, OVERLAP)
    passages, header = [], ""
    for number, page in enumerate(pages, 1):
        text = unicodedata.normalize("NFC", page)
        tables = list(_table_bodies(text, header))
        for start, piece in splitter.chunk_indices(text):
            header = next((header for body, header in tables if start in body), "")
            passages.append(Passage(path, number if path.lower().endswith(".pdf") else None, header + piece))
        header = tables[-1][1] if tables else ""
    if not unread:
        return passages, ""
    where = f" on page {', '.join(map(str, unread[:20]))}" if len(pages) > 1 else ""
    return passages, f"{path} has a scan or a picture{where} that was not read. {why_unread()}"


def _table_bodies(text: str, earlier: str) -> Iterator[tuple[range, str]]:
    """Where each table's rows are, and its header: the first row, or the few that come before any figure.

    A table that begins with figures may go on from the last page, whose header is `earlier`.
    """
    for table in TABLE.finditer(f"{text}\n"):
        rows = table[0].splitlines(keepends=True)
        top = list(takewhile(_may_be_header, rows))
        if not top and rows[0].count("|") == earlier.partition("\n")[0].count("|"):
            yield range(*table.span()), earlier
            continue
        if not 0 < len(top) <= min(MAX_HEADER_ROWS, len(rows) - 1):
            top = rows[:1] if re.search(r"\w", rows[1]) else rows[:2]  # with Markdown's line of dashes
        header = "".join(top)
        yield range(table.start() + 1, table.end()), header[:MAX_HEADER]
        earlier = ""


def _may_be_header(row: str) -> bool:
    cells = [cell.strip() for cell in row.strip().removeprefix("|").split("|")]
    return not cells[0] or not any(map(FIGURE.fullmatch, cells))


def _pages(file: Path, name: str) -> tuple[list[str], list[int]]:
    """The text of each page, and the numbers of those that are unread pictures. Only a PDF has more than one."""
    suffix = file.suffix.lower()
    _check_size(file.stat().st_size, name)
    data = file.read_bytes()
    if suffix == ".pdf":
        return pdf_pages(data, name, ocr=True)
    if suffix in PICTURES:
        check_picture(data, name)
        text = picture_text(data)
        return [text], [] if text else [1]
    if suffix in OFFICE:
        return [_office_text(data, suffix, name)], []
    if suffix in (".csv", ".tsv"):
        return [_office_text(_text(data, None, name).encode(), ".csv", name)], []
    if suffix in (".html", ".htm"):
        return [html_text(_text(data, codec_of_page(data), name))], []
    return [_text(data, None, name)], []


def _text(data: bytes, codec: str | None, name: str) -> str:
    problem = f"{name} is not text in the encoding {codec or 'UTF-8'}. Save it as UTF-8."
    try:
        text = decode(data, codec, errors="strict")
    except UnicodeError:
        raise ToolError(problem) from None
    if "\0" in text:
        raise ToolError(problem)
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _office_text(data: bytes, suffix: str, name: str) -> str:
    anydoc, etree = require("anydoc", "documents"), require("lxml.etree", "documents")
    try:
        if data.startswith(b"PK"):  # `is_zipfile` would take a .doc for the theme that is zipped inside it
            data = _spelled_out(zipfile.ZipFile(io.BytesIO(data)), name, etree)
        text = anydoc.to_markdown_bytes(data, anydoc.format_from_bytes(data) or anydoc.format_from_extension(suffix))
    except ToolError:
        raise
    except Exception as error:  # a damaged file can fail anywhere in the libraries
        raise ToolError(f"{name} can't be read ({describe(error)}). Save it again, with no password.") from None
    if not text.strip() and suffix != ".csv":
        raise ToolError(f"{name} has no text. If it holds scans, save it as a PDF.")
    return re.sub(r"\\([^\w|]|_)", r"\1", EMPTY_ROW.sub("", text))  # Markdown's escapes would break up codes


def _spelled_out(archive: zipfile.ZipFile, name: str, etree: Any) -> bytes:
    """A copy of an Office file, in which what anydoc passes over is plain text."""
    _check_size(sum(member.file_size for member in archive.infolist()), name)
    parts = {path: archive.read(path) for path in archive.namelist()}
    edited = r"word/(document\d*|styles|footnotes|endnotes|header\d*|footer\d*)|ppt/slides/slide\d+|xl/sharedStrings"
    trees = {path: etree.fromstring(parts[path]) for path in parts if re.fullmatch(rf"({edited})\.xml", path)}
    margins = [block for tree in trees.values() if tree.tag.endswith(("}hdr", "}ftr")) for block in tree]
    for path, tree in trees.items():
        for body in tree.iterfind("{*}body"):
            body.extend(map(deepcopy, margins))
        _spell_out(tree, trees.get("word/styles.xml", tree), etree)
        parts[path] = etree.tostring(tree)
    with zipfile.ZipFile(copy := io.BytesIO(), "w") as written:
        for path, part in parts.items():
            written.writestr(path, part)
    return copy.getvalue()


def _spell_out(tree: Any, styles: Any, etree: Any) -> None:
    """Marks raised text, gives Word's older check boxes a sign, and repeats a cell in the rows that it spans."""

    def value(element: Any, path: str, default: str = "") -> str:
        found = element.find("/".join(f"{{*}}{tag}" for tag in path.split("/")))
        return default if found is None else str(next(iter(found.values()), "on"))

    raised_styles = [
        style.get(f"{style.tag}Id")
        for style in styles.iterfind("{*}style")
        if value(style, "rPr/vertAlign") == "superscript"
    ]
    was_raised = False
    for run in list(tree.iter("{*}r")):
        is_raised = (
            value(run, "rPr/vertAlign") == "superscript"
            or value(run, "rPr/rStyle") in raised_styles
            or run.xpath("*[@baseline > 0]")
        )
        for text in run.iterfind("{*}t"):
            text.text = ("^" if is_raised and not was_raised else "") + (text.text or "")
        was_raised = is_raised
        for box in run.iterfind(".//{*}ffData/{*}checkBox"):
            sign = run.makeelement(run.tag)
            is_ticked = value(box, "checked", value(box, "default")) in ("1", "true", "on")
            etree.SubElement(sign, run.tag.removesuffix("r") + "t").text = "☒" if is_ticked else "☐"
            run.addprevious(sign)
    for table in tree.iter("{*}tbl"):
        above: dict[int, list[Any]] = {}
        for row in table.iterfind("{*}tr"):
            column = int(value(row, "trPr/gridBefore", "0"))
            for cell in row.iterfind("{*}tc"):
                if value(cell, "tcPr/vMerge") in ("on", "continue"):
                    cell[1:] = map(deepcopy, above.get(column, []))
                above[column] = cell.findall("{*}p")
                column += int(value(cell, "tcPr/gridSpan", "1"))
    etree.strip_elements(tree, "{*}vMerge")


def _check_size(size: int, name: str) -> None:
    if size > MAX_BYTES:
        raise ToolError(f"{name} holds {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it.")


# `Listing`: the documents in a folder at one moment, and whether they have changed since.

LARGE = 500  # files, above which a look at every one would be most of a search's time
MAX_AGE = 300  # seconds for which a listing is used, since a network drive does not report what others change

Stamp = tuple[int, int, int]


class Listing:
    """`stamps` has, by path from the root, a value for each document that changes when the file does."""

    def __init__(self, folder: Folder, index: Path, watch: bool) -> None:
        self.folder, self._index, self._made = folder, str(index), time.monotonic()
        self.stamps: dict[str, Stamp] = {}
        self.problems: list[str] = []
        self._other_kinds: list[str] = []
        self._folder_stamps: dict[str, Stamp | None] = {}
        self._changes = self._watch() if watch else None  # first, so that no change falls between the two
        try:
            self._add("")
        except OSError as error:
            raise ConfigError(f"Can't read the folder {folder.root}: {error.strerror}. Check the path.") from None
        if others := sorted(self._other_kinds):
            more = f" and {len(others) - 20} more" if others[20:] else ""
            self.problems.append(
                f"{', '.join(others[:20])}{more}, of a kind that is not read. Save each as text or PDF."
            )

    def is_current(self) -> bool:
        """Whether the system has reported no change. Its reports take a moment, so folders are looked at as well."""
        if not self._changes or time.monotonic() > self._made + MAX_AGE:
            return False
        with suppress(OSError, RuntimeError, StopIteration):
            folders = islice(self._folder_stamps.items(), LARGE)
            return not next(self._changes) and all(self._stamp_now(path) == stamp for path, stamp in folders)
        return False

    def _watch(self) -> Iterator[set[Any]] | None:
        changes: Iterator[set[Any]] = require("watchfiles", "documents").watch(
            self.folder.root,
            watch_filter=lambda _, path: self._concerns(path),
            yield_on_timeout=True,
            force_polling=False,
            rust_timeout=1,
            debounce=1,
            step=1,
        )
        with suppress(OSError, RuntimeError):  # the system allows only so many watches
            next(changes)
            return changes
        return None

    def _concerns(self, path: str) -> bool:
        return not path.startswith(self._index) and f"{os.sep}." not in path.removeprefix(str(self.folder.root))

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
                elif not entry.is_dir() and not entry.is_symlink() and self._concerns(entry.path):
                    self._other_kinds.append(path)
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
