"""Locks on files that hold whatever else this process opens and closes.

SQLite's own are POSIX record locks, and a process loses those as soon as any of its code closes the same file:
a tool that reads, copies or searches the store's folder is enough. These belong to one open file instead.
"""

from __future__ import annotations

import io
import os
import struct
import sys
import time
import weakref
from contextlib import suppress
from pathlib import Path

_OPEN_FILES: weakref.WeakSet[io.FileIO] = weakref.WeakSet()

if sys.platform == "win32":
    import msvcrt

    def _lock(file: io.FileIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)

    def _unlock(file: io.FileIO) -> None:
        msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def _lock(file: io.FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def _unlock(file: io.FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)

    def _close_inherited() -> None:
        """A tool's forked worker would otherwise hold the locks after this process has died."""
        for file in _OPEN_FILES:
            file.close()

    os.register_at_fork(after_in_child=_close_inherited)


class FileLock:
    """A lock on an empty file of its own. The system frees it when its process dies."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._file: io.FileIO | None = None

    def acquire(self, timeout: float) -> bool:
        deadline = time.monotonic() + timeout
        while True:
            file = self._file = self._file or _open(self._path, os.O_CREAT)
            try:
                _lock(file)
            except (BlockingIOError, PermissionError):
                if time.monotonic() >= deadline:
                    return False
                time.sleep(0.001)
                continue
            if os.fstat(file.fileno()).st_nlink:
                return True
            self.close()  # its last holder removed it

    def release(self) -> None:
        if self._file:
            with suppress(PermissionError):  # on Windows, if it is not held
                _unlock(self._file)

    def remove(self) -> None:
        """Release it and delete its file. Only its holder may."""
        if sys.platform == "win32":  # which deletes no file that is open
            self.close()
        with suppress(OSError):
            self._path.unlink()
        self.close()

    def close(self) -> None:
        if self._file:
            self._file.close()
            self._file = None


def pin_log(database: Path) -> list[io.FileIO]:
    """Until these files are closed, any SQLite sees that the log is in use, and won't reset or delete it."""
    pins = []
    if sys.platform == "linux":
        # The bytes on which each of SQLite's connections keeps a shared lock: https://sqlite.org/walformat.html
        for path, start, length in ((database, 0x40000002, 510), (Path(f"{database}-shm"), 128, 1)):
            pins.append(_open(path))
            fcntl.fcntl(pins[-1], fcntl.F_OFD_SETLKW, struct.pack("hhqqi4x", fcntl.F_RDLCK, 0, start, length, 0))
    return pins


def _open(path: Path, flags: int = 0) -> io.FileIO:
    file = io.FileIO(os.open(path, os.O_RDONLY | flags, 0o666))
    _OPEN_FILES.add(file)
    return file
