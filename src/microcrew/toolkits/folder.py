"""`Folder`: the files that a toolkit may reach, and their text."""

from __future__ import annotations

import io
import os
from pathlib import Path

from microcrew.records import pdf
from microcrew.records.errors import ConfigError, GraphError, ToolError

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
        pages = pdf.page_texts(data, repr(path))
    except GraphError as error:
        raise ToolError(str(error)) from None
    no_text = "(This page has no text. It may be a scan.)"
    return "\n\n".join(f"[Page {number}]\n{text or no_text}" for number, text in enumerate(pages, 1))
