"""`Files`: reading, writing and listing the files of one folder."""

from __future__ import annotations

import os
import shutil
import uuid
from pathlib import Path

from microcrew.records.errors import ToolError
from microcrew.records.values import valid_unicode
from microcrew.toolkits.folder import MAX_BYTES, Folder
from microcrew.tools.tool import tool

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
