"""A store's database in one SQLite file, or in memory."""

from __future__ import annotations

import io
import os
import sqlite3
import struct
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from microcrew._files import create_private
from microcrew._stores import migrations
from microcrew._stores.database import TABLES, VERSION, T, Transaction, check_version
from microcrew.errors import StoreError

APPLICATION_ID = 0x6D637277  # "mcrw", so that another program's database is never written to
PATIENCE = 30.0  # seconds to wait for another process

# A write-ahead log needs locks that last between transactions. Windows never drops them, and Linux has `pin_log`.
JOURNAL_MODE = "WAL" if sys.platform in ("linux", "win32") else "DELETE"

# Looking for damage reads the whole file. It is done at each opening of a small one, and at the first of a larger one.
ALWAYS_CHECKED = 4 * 2**20
CHECKED_ONCE = 256 * 2**20
_checked: set[Path] = set()

_ADVICE = {
    "SQLITE_FULL": "The disk is full. Free some space and run again; what was written is kept.",
    "SQLITE_IOERR": "The disk may be full. Free some space and run again; what was written is kept.",
    "SQLITE_CANTOPEN": "Check that the path is a file that you may write, in a folder that you may write.",
    "SQLITE_READONLY": "Check that you may write the file and its folder.",
    "SQLITE_BUSY": "Another program keeps it locked. Close that one and run again.",
}
_DAMAGED = "It is damaged or is no store, and was left as it is. Restore it from a copy, or give another path."


class SQLite:
    """Processes take turns by a lock of ours, since a tool can make this one lose SQLite's (see `locks`)."""

    def __init__(self, path: Path | None) -> None:
        self.name = str(path or "in memory")
        self.driver = os.urandom(8).hex()
        self._path = path
        self._threads = threading.Lock()
        self._processes = FileLock(Path(f"{path}-lock")) if path else None
        self._presence: FileLock | None = None
        self._pins: list[io.FileIO] = []
        self._damage: sqlite3.Error | None = None
        with self._explained():
            if path:
                create_private(path)
            self._db = sqlite3.connect(
                path or ":memory:", timeout=PATIENCE, isolation_level=None, check_same_thread=False
            )
        try:
            with self._turn():
                self._prepare()
        except BaseException:
            self.close()
            raise

    def _prepare(self) -> None:
        marks = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, tables = self.execute(marks)[0]
        if (application, version, tables) == (0, 0, 0):
            self.execute("PRAGMA auto_vacuum = FULL")
        elif application != APPLICATION_ID:
            raise StoreError(f"{self.name} is another program's database, and was left as it is. Give another path.")
        check_version(self.name, version)
        if self._path:
            self._check_for_damage(self._path)
            self._start_journal(self._path)
        if version < VERSION:
            self._upgrade(version)

    def _check_for_damage(self, path: Path) -> None:
        if path.stat().st_size <= (ALWAYS_CHECKED if path in _checked else CHECKED_ONCE):
            ((verdict,),) = self.execute("PRAGMA quick_check(1)")
            if verdict != "ok":
                raise sqlite3.DatabaseError(verdict.splitlines()[-1])
            _checked.add(path)

    def _start_journal(self, path: Path) -> None:
        self.execute("PRAGMA synchronous = NORMAL")
        if self.execute(f"PRAGMA journal_mode = {JOURNAL_MODE}") == [("wal",)]:
            self.execute("PRAGMA user_version")  # a first read makes the log's files
            self._pins = pin_log(path)
        self._presence = FileLock(self._presence_file(self.driver))
        self._presence.acquire(PATIENCE)
        for file in path.parent.iterdir():
            if file.name.startswith(f"{path.name}-lock-on-"):
                self.is_alive(file.name.rpartition("-")[2], 0)  # removes what a killed process left

    def _upgrade(self, version: int) -> None:
        """One transaction, so that a process which is killed here leaves the file as it was."""
        with self._db:
            self.execute("BEGIN IMMEDIATE")
            if version == 1:
                migrations.set_aside(self, Path(self.name))
            for statement in TABLES if version < 2 else migrations.FROM_FORMAT_2:
                self.execute(statement.format(serial="INTEGER PRIMARY KEY", keys_only="WITHOUT ROWID"))
            if version == 1:
                migrations.copy_over(self)
            self.execute(f"PRAGMA application_id = {APPLICATION_ID}")
            self.execute(f"PRAGMA user_version = {VERSION}")
        if version == 1:
            with suppress(sqlite3.OperationalError):  # with no room to shrink it, the file is as good, only larger
                self._db.executescript("PRAGMA auto_vacuum = FULL; VACUUM; PRAGMA wal_checkpoint(TRUNCATE)")

    def transact(self, work: Callable[[Transaction], T], *, writes: bool = True) -> T:
        with self._turn(), self._db:
            if writes and self._damage:
                raise self._damage
            self._db.execute("BEGIN IMMEDIATE" if writes else "BEGIN")
            return work(self)

    def close(self) -> None:
        with suppress(StoreError), self._turn():
            if not self._damage:  # or the pins stay, so that the log is not copied into the file
                self._unpin()
            self._db.close()
            if self._processes:
                self._processes.remove()
        if self._presence:
            self._presence.remove()
        self._unpin()

    def _unpin(self) -> None:
        while self._pins:
            self._pins.pop().close()

    @contextmanager
    def _turn(self) -> Iterator[None]:
        with self._threads, self._explained():
            self._db.in_transaction  # noqa: B018 - raises if the store is closed, before a lock's file is made anew
            try:
                if self._processes and not self._processes.acquire(PATIENCE):
                    raise StoreError(f"The store {self.name} can't be used. {_ADVICE['SQLITE_BUSY']}")
                yield
            finally:
                if self._processes:
                    self._processes.release()

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.ProgrammingError, UnicodeEncodeError) as error:
            raise StoreError(f"The store {self.name} can't take this: {error}") from error
        except (sqlite3.Error, OSError, ValueError, KeyError) as error:
            code = "SQLITE_CANTOPEN" if isinstance(error, OSError) else getattr(error, "sqlite_errorname", "")
            advice = next((advice for name, advice in _ADVICE.items() if code.startswith(name)), _DAMAGED)
            if type(error) is sqlite3.DatabaseError:
                self._damage = error
            raise StoreError(f"The store {self.name} can't be used: {error}. {advice}") from error

    # The `Transaction`.

    def execute(self, statement: str, *values: Any) -> list[Any]:
        return self._db.execute(statement, values).fetchall()

    def change(self, statement: str, *values: Any) -> int:
        return self._db.execute(statement, values).rowcount

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        self._db.executemany(statement, rows)

    def lock(self, name: str, *, shared: bool = False) -> None:
        """There is only ever one transaction."""

    def is_alive(self, driver: str, since: float) -> bool:
        if driver == self.driver:
            return True
        presence = FileLock(self._presence_file(driver))
        if presence.acquire(timeout=0):
            presence.remove()
            return False
        presence.close()
        return True

    def _presence_file(self, driver: str) -> Path:
        return Path(f"{self._path}-lock-on-{driver if driver.isalnum() else ''}")


# Locks on files that hold whatever else this process opens and closes.
#
# SQLite's own are POSIX record locks, and a process loses those as soon as any of its code closes the same file:
# a tool that reads, copies or searches the store's folder is enough. These belong to one open file instead.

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
