"""`Files`: reading, writing and listing the text files of one folder."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from microcrew.records.codec import valid_unicode
from microcrew.records.errors import ConfigError, ToolError
from microcrew.tools.tool import tool

MAX_BYTES = 20_000_000
PART = 12_000  # characters, so that a part and its note fit in one tool result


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
        return real.is_relative_to(self.root) and (
            self.hidden or not any(name.startswith(".") for name in real.relative_to(self.root).parts)
        )

    def find(self, path: str) -> Path:
        if "\0" in path or not self.holds(self.root / path):
            raise ToolError(
                f"{path!r} is hidden or outside the folder. Give a path inside it, with no leading / or dot."
            )
        return Path(os.path.realpath(self.root / path))

    def names(self, folder: Path) -> list[str]:
        entries = sorted(filter(self.holds, folder.iterdir())) if folder.is_dir() else []
        return [entry.relative_to(self.root).as_posix() + "/" * entry.is_dir() for entry in entries]

    def read(self, path: str) -> str:
        if not (file := self.find(path)).is_file():
            raise ToolError(
                f"There is no file {path!r}. The folder has: {', '.join(self.names(self.root)[:50]) or 'nothing'}."
            )
        if (size := file.stat().st_size) > MAX_BYTES:
            raise ToolError(f"{path!r} has {size:,} bytes, and the limit is {MAX_BYTES:,}. Split it.")
        problem = (
            f"{path!r} is not text in the encoding {self.encoding}. Save it as UTF-8, or set the toolkit's `encoding`."
        )
        try:
            text = file.read_text(self.encoding)
        except UnicodeError:
            raise ToolError(problem) from None
        if "\0" in text:
            raise ToolError(problem)
        return text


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
        self.tools = [self.read_file, self.list_files] + ([] if read_only else [self.write_file])
        for each in self.tools:
            each.approve = approve

    @tool
    def read_file(self, path: str, part: int = 1) -> str:
        """Read a text file."""
        return part_of(self._folder.read(path), part) or "The file is empty."

    @tool
    def list_files(self, folder: str = ".") -> str:
        """List the files in a folder."""
        if (found := self._folder.find(folder)) != self._folder.root and not found.is_dir():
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
        draft = file.with_name(f".{uuid.uuid4().hex}.tmp")
        try:
            file.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as stream:
                if file.exists():
                    shutil.copymode(file, draft)
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
            draft.replace(file)
        except OSError as error:
            raise ToolError(f"Can't write {path!r}: {error.strerror}.") from None
        finally:
            if draft.exists():
                draft.unlink()
        return f"Saved {path}."
