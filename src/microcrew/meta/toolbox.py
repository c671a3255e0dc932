"""`Toolbox`: written tools, kept in a folder as one readable file each."""

from __future__ import annotations

import math
import re
import uuid
from pathlib import Path

from microcrew.meta.source import NAME, Source, read_source
from microcrew.meta.venv import Venv
from microcrew.meta.written import Runner
from microcrew.records.errors import ConfigError, ToolError, require
from microcrew.tools.tool import Tool

VERSION = 1
HEADER = "# microcrew tool, format"


class Toolbox:
    """A toolkit of functions that never run in this process. Each call gets `seconds` and `max_bytes` of memory.

    With `packages=True`, one that imports what the sandbox lacks runs in a subprocess, once a person approves it.
    """

    def __init__(
        self, folder: str | Path, *, seconds: float = 5, max_bytes: int = 128_000_000, packages: bool = False
    ) -> None:
        require("pydantic_monty", "sandbox")
        if not (
            isinstance(seconds, int | float) and 0 < seconds < math.inf and isinstance(max_bytes, int) and max_bytes > 0
        ):
            raise ConfigError(f"seconds={seconds!r} and max_bytes={max_bytes!r} are limits. Give numbers above 0.")
        self.folder = Path(folder).expanduser().resolve()
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"Can't make the folder {self.folder}: {error.strerror}. Name another.") from None
        self._runner = Runner(seconds, max_bytes, Venv(self.folder) if packages else None)

    @property
    def tools(self) -> list[Tool]:
        """What the folder holds now."""
        return [self._runner.as_tool(self._read(file)) for file in self._files()]

    def add(self, source: str) -> Tool:
        """Keep a documented function with typed parameters, in place of any tool of its name."""
        return self._runner.as_tool(self._keep(read_source(source)))

    def remove(self, name: str) -> None:
        if not (NAME.fullmatch(name) and (file := self.folder / f"{name}.py").is_file()):
            held = ", ".join(file.stem for file in self._files()) or "none"
            raise ToolError(f"The toolbox has no tool named {name!r}. It has: {held}.")
        self._text(file)
        file.unlink()

    def _texts(self) -> dict[str, str]:
        # Format 1 of the keys knew this step by its bytecode, so runs of that format are found only while it stays.
        return {file.stem: self._read(file).text for file in self._files()}

    def _files(self) -> list[Path]:
        return sorted(file for file in self.folder.glob("*.py") if NAME.fullmatch(file.stem))

    def _keep(self, source: Source) -> Source:
        if (file := self.folder / f"{source.name}.py").exists():
            self._text(file)  # what is not ours is never replaced
        draft = self.folder / f".{uuid.uuid4().hex}.tmp"
        draft.write_text(f"{HEADER} {VERSION}\n{source.text}", "utf-8")
        draft.replace(file)
        return source

    def _read(self, file: Path) -> Source:
        text = self._text(file)
        try:
            return read_source(text, file.stem)
        except ToolError as error:
            raise ToolError(f"{file}: {error}") from None

    def _text(self, file: Path) -> str:
        try:
            first, _, text = file.read_text("utf-8-sig").lstrip().partition("\n")
        except (OSError, UnicodeError) as error:
            raise ToolError(f"Can't read {file} as UTF-8 text ({error}). Save it so, or move it away.") from None
        if not (found := re.fullmatch(rf"{HEADER} (\d{{1,9}})", first.strip())):
            raise ToolError(f"{file} is not a tool's file, which starts with `{HEADER} {VERSION}`. Move it away.")
        if int(found[1]) > VERSION:
            raise ToolError(f"{file} has format {found[1]}, and we read {VERSION}. Upgrade microcrew.")
        return text
