"""`Listing`: the documents in a folder at one moment, and whether they have changed since."""

from __future__ import annotations

import os
import time
from collections.abc import Iterable
from pathlib import Path

from microcrew.records.errors import ConfigError
from microcrew.toolkits.documents.reading import SUFFIXES
from microcrew.toolkits.folder import Folder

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
