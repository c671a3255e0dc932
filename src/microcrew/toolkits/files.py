"""`Files`: reading, writing and listing the files of one folder."""

from __future__ import annotations

import io
import os
from pathlib import Path

from microcrew._files import write_whole
from microcrew._pages import pdf_pages, why_unread
from microcrew._values import valid_unicode
from microcrew.errors import ConfigError, GraphError, ToolError
from microcrew.tools import tool

PART = 12_000  # characters, so that a part and its note fit in one tool result


def part_of(text: str, part: int) -> str:
    """One part of a long text, with a note on how to get the next."""
    parts = -(-len(text) // PART)
    if parts <= 1:
        return text
    if not 1 <= part <= parts:
        raise ToolError(f"There is no part {part}. Ask for one from 1 to {parts}.")
    more = f" Call again with part={part + 1} for more." if part < parts else ""
    return f"{text[(part - 1) * PART : part * PART]}\n[Part {part} of {parts}.{more}]"


class Files:
    """The files under `root`. With `approve=True`, a person approves each read, write and listing."""

    def __init__(
        self,
        root: str | Path,
        approve: bool = False,
        *,
        read_only: bool = False,
        hidden: bool = False,
        encoding: str = "utf-8-sig",
    ) -> None:
        self._folder = Folder(root, encoding, hidden)
        self.root, self.hidden, self.encoding = self._folder.root, hidden, encoding
        for bound in (self.read_file, self.list_files, self.write_file):
            bound.approve = approve
        self.tools = [self.read_file, self.list_files]
        if not read_only:
            self.tools.append(self.write_file)

    @tool
    def read_file(self, path: str, part: int = 1) -> str:
        """Read a text file."""
        return part_of(self._folder.read(path), part) or "The file is empty."

    @tool
    def list_files(self, folder: str = ".") -> str:
        """List the files in a folder."""
        found = self._folder.find(folder)
        if found != self._folder.root and not found.is_dir():
            raise ToolError(f"There is no folder {folder!r}. Leave `folder` out to list the top one.")
        return "\n".join(self._folder.names(found)) or "The folder is empty."

    @tool
    def write_file(self, path: str, text: str) -> str:
        """Save text to a file, replacing what it held."""
        file, encoding = self._folder.find(path), self._folder.encoding.removesuffix("-sig")  # no byte-order mark
        try:
            data = valid_unicode(text).encode(encoding)
        except UnicodeEncodeError as error:
            raise ToolError(
                f"These files are {encoding}, which has no {error.object[error.start]!r}. Leave it out."
            ) from None
        if file == self._folder.root or file.is_dir():
            raise ToolError(f"{path!r} is a folder. Give the name of a file.")
        if file.exists() and not file.stat().st_mode & 0o222:  # a rename would replace it all the same
            raise ToolError(f"{path!r} is read-only. Save the text under another name.")
        if len(data) > MAX_BYTES:
            raise ToolError(f"The text has {len(data):,} bytes, and the limit is {MAX_BYTES:,}. Split it.")
        try:
            write_whole(file, data)
        except OSError as error:
            raise ToolError(f"Can't write {path!r}: {error.strerror}.") from None
        return f"Saved {path}."


# `Folder`: the files that a toolkit may reach, and their text.

MAX_BYTES = 20_000_000


class Folder:
    """A folder that no path leads out of. Hidden names are out of bounds too, since .env and .git hold keys."""

    def __init__(self, root: str | Path, encoding: str = "utf-8-sig", hidden: bool = False) -> None:
        try:
            "".encode(encoding)
        except LookupError:
            raise ConfigError(f'There is no encoding {encoding!r}. Give one such as "utf-8" or "cp1252".') from None
        self.root, self.encoding, self.hidden = Path(root).expanduser().resolve(), encoding, hidden

    def holds(self, path: Path) -> bool:
        real = Path(os.path.realpath(path))
        if not real.is_relative_to(self.root):
            return False
        # At a link that leads in a circle, realpath gives up, and leaves the links after it unresolved.
        if any(os.path.islink(step) for step in (real, *real.parents)):
            return False
        return self.hidden or not any(name.startswith(".") for name in real.relative_to(self.root).parts)

    def find(self, path: str) -> Path:
        if "\0" in path or not self.holds(self.root / path):
            raise ToolError(
                f"{path!r} is hidden or outside the folder. Give a path inside it, with no leading / or dot."
            )
        return Path(os.path.realpath(self.root / path))

    def names(self, folder: Path) -> list[str]:
        """What a folder holds, as paths from the root. A folder's ends with a slash."""
        entries = sorted(filter(self.holds, folder.iterdir())) if folder.is_dir() else []
        return [entry.relative_to(self.root).as_posix() + ("/" if entry.is_dir() else "") for entry in entries]

    def read(self, path: str) -> str:
        """The text of a text file or a PDF."""
        file = self.find(path)
        if not file.is_file():
            listing = ", ".join(self.names(self.root)[:50]) or "nothing"
            raise ToolError(f"There is no file {path!r}. The folder has: {listing}.")
        size = file.stat().st_size
        if size > MAX_BYTES:
            raise ToolError(f"{path!r} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it.")
        data = file.read_bytes()
        if data.startswith(b"%PDF-") or (file.suffix.lower() == ".pdf" and b"%PDF-" in data[:1024]):
            return _pdf_text(data, path)
        problem = (
            f"{path!r} is not text in the encoding {self.encoding}. Save it as UTF-8, or set the toolkit's `encoding`."
        )
        try:
            text = io.TextIOWrapper(io.BytesIO(data), self.encoding).read()
        except UnicodeError:
            raise ToolError(problem) from None
        if "\0" in text:
            raise ToolError(problem)
        return text


def _pdf_text(data: bytes, path: str) -> str:
    try:
        pages, unread = pdf_pages(data, repr(path), ocr=True)
    except GraphError as error:
        raise ToolError(str(error)) from None
    for number in unread:
        pages[number - 1] = f"{pages[number - 1]}\n(This page may be a scan. {why_unread()})".strip()
    return "\n\n".join(f"[Page {number}]\n{text}" for number, text in enumerate(pages, 1))
