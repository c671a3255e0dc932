"""The store: runs, their journals and events, and sessions, in one SQLite file. docs/formats.md has the format."""

from __future__ import annotations

import json
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from microcrew.records.codec import dump_event, load_event
from microcrew.records.errors import StoreError
from microcrew.records.events import Event, RunFinished, TextDelta

MAX_TURNS = 20
MAX_TURNS_IN_MEMORY = 10_000  # of all the sessions of a crew that has no store
VERSION = 1
APPLICATION_ID = 0x6D637277  # "mcrw", so that another program's database is never written to
_TABLES = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, crew TEXT, status TEXT, session TEXT, updated REAL, opening TEXT,"
    " driver TEXT)",
    "CREATE TABLE calls (run TEXT, key TEXT, outcome TEXT, PRIMARY KEY (run, key))",
    "CREATE TABLE events (id INTEGER PRIMARY KEY, run TEXT, event TEXT)",
    "CREATE TABLE turns (id INTEGER PRIMARY KEY, crew TEXT, session TEXT, run TEXT, said TEXT, answer TEXT,"
    " UNIQUE (crew, session, run))",
    "CREATE INDEX runs_by_session ON runs (session)",
    "CREATE INDEX events_by_run ON events (run)",
    "CREATE INDEX turns_by_run ON turns (run)",
    f"PRAGMA application_id = {APPLICATION_ID}",
    f"PRAGMA user_version = {VERSION}",
)
_ADVICE = {
    "SQLITE_FULL": "The disk is full. Free some space and run again; what was written is kept.",
    "SQLITE_IOERR": "The disk may be full. Free some space and run again; what was written is kept.",
    "SQLITE_CANTOPEN": "Check that the path is a file that you may write, in a folder that you may write.",
    "SQLITE_READONLY": "Check that you may write the file and its folder.",
    "SQLITE_BUSY": "Another program keeps it locked. Close that one and run again.",
}
_DAMAGED = "It is damaged or is no store, and was left as it is. Restore it from a copy, or give another path."


@dataclass(frozen=True)
class RunInfo:
    """A stored run. Besides a result's statuses it can be `running`, or `interrupted` if its process died."""

    run_id: str
    crew: str
    status: str
    session: str | None
    updated: float


class Store:
    """Several threads and processes may share one. With no path it lives in memory."""

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self.path = None if path is None else Path(path).expanduser().resolve()
        self._lock = threading.RLock()
        with self._explained():
            if self.path:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(
                self.path or ":memory:", timeout=30, isolation_level=None, check_same_thread=False
            )
            weakref.finalize(self, self._db.close)
            self._prepare()

    def _prepare(self) -> None:
        marks = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        if self._db.execute(marks).fetchone() == (0, 0, 0):
            with self._writing() as db:
                for statement in _TABLES if db.execute(marks).fetchone() == (0, 0, 0) else ():
                    db.execute(statement)
        application, version, _ = self._db.execute(marks).fetchone()
        if application != APPLICATION_ID:
            raise StoreError(f"{self.path} is another program's database, and was left as it is. Give another path.")
        if version > VERSION:
            raise StoreError(f"The store {self.path} has format {version}, newer than {VERSION}. Upgrade microcrew.")
        with suppress(sqlite3.OperationalError):  # busy: whoever holds it is making the same switch
            self._db.execute("PRAGMA journal_mode = WAL")
        self._db.execute("PRAGMA synchronous = NORMAL")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        with self._lock:
            self._db.close()

    def runs(self, session: str | None = None, *, run_id: str | None = None) -> list[RunInfo]:
        """The stored runs, newest first: all, or those with this session or id."""
        wanted = {column: value for column, value in (("session", session), ("id", run_id)) if value is not None}
        where = " AND ".join(["true", *(f"{column} = ?" for column in wanted)])
        rows = self._read(
            f"SELECT id, crew, status, session, updated, driver FROM runs WHERE {where}", *wanted.values()
        )
        found = [
            RunInfo(id, crew, "interrupted" if status == "running" and not self._is_alive(driver) else status, *rest)
            for id, crew, status, *rest, driver in rows
        ]
        return sorted(found, key=lambda run: -run.updated)

    def events(self, run_id: str) -> list[Event]:
        """The events of a run's latest attempt, which include what that replayed. Outputs come back as plain JSON."""
        self._driver_of(run_id)
        with self._explained():
            rows = self._read("SELECT event FROM events WHERE run = ? ORDER BY id", run_id)
            return [load_event(json.loads(text)) for (text,) in rows]

    def delete(self, run_id: str) -> None:
        """Remove a run, with its calls, events and session turn."""
        with self._writing() as db:
            self._take_over(run_id, self._driver_of(run_id))
            for table, column in (("runs", "id"), ("calls", "run"), ("events", "run"), ("turns", "run")):
                db.execute(f"DELETE FROM {table} WHERE {column} = ?", (run_id,))

    def claim(self, run_id: str) -> StoredRun:
        """Become the run's one driver, until the claim is closed."""
        return StoredRun(self, run_id)

    def turns(self, crew: str, session: str) -> list[tuple[str, str]]:
        sql = "SELECT said, answer FROM turns WHERE crew = ? AND session = ? ORDER BY id DESC LIMIT ?"
        return self._read(sql, crew, session, MAX_TURNS)[::-1]

    def add_turn(self, crew: str, session: str, run_id: str, said: str, answer: str) -> None:
        with self._writing() as db:
            db.execute(
                "INSERT INTO turns VALUES (NULL, ?, ?, ?, ?, ?)"
                " ON CONFLICT DO UPDATE SET said = excluded.said, answer = excluded.answer",
                (crew, session, run_id, said, answer),
            )
            mine = "FROM turns WHERE crew = :crew AND session = :session"
            stale = f"DELETE {mine} AND id NOT IN (SELECT id {mine} ORDER BY id DESC LIMIT {MAX_TURNS})"
            db.execute(stale, {"crew": crew, "session": session})
            if not self.path:
                db.execute("DELETE FROM turns WHERE id <= (SELECT max(id) FROM turns) - ?", (MAX_TURNS_IN_MEMORY,))

    # One driver for a run. It holds a lock on a file of its own, which the system frees when its process dies.

    def _lock_file(self, driver: str) -> Path:
        return Path(f"{self.path}-lock-{driver if driver.isalnum() else ''}")

    def _hold(self, driver: str) -> sqlite3.Connection:
        lock = sqlite3.connect(self._lock_file(driver), timeout=0, isolation_level=None, check_same_thread=False)
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        return lock

    def _is_alive(self, driver: str | None) -> bool:
        if not driver or not self._lock_file(driver).exists():
            return False
        try:
            with closing(sqlite3.connect(f"{self._lock_file(driver).as_uri()}?mode=ro", timeout=0, uri=True)) as lock:
                lock.execute("SELECT * FROM sqlite_master")
        except sqlite3.OperationalError as error:
            return error.sqlite_errorname == "SQLITE_BUSY"
        return False

    def _driver_of(self, run_id: str) -> str | None:
        for (driver,) in self._read("SELECT driver FROM runs WHERE id = ?", run_id):
            return driver  # type: ignore[no-any-return]
        raise StoreError(f"The store {self.path} has no run {run_id!r}. List its runs with `microcrew runs`.")

    def _take_over(self, run_id: str, driver: str | None) -> None:
        if self._is_alive(driver):
            raise StoreError(f"The run {run_id!r} is already running. Wait for it, stop it, or use another run_id.")
        if driver:
            self._lock_file(driver).unlink(missing_ok=True)

    def _read(self, sql: str, *values: Any) -> list[Any]:
        with self._lock, self._explained():
            return self._db.execute(sql, values).fetchall()

    @contextmanager
    def _writing(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained(), self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield self._db

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.Error, OSError, ValueError, KeyError) as error:
            code = "SQLITE_CANTOPEN" if isinstance(error, OSError) else getattr(error, "sqlite_errorname", "")
            advice = next((advice for name, advice in _ADVICE.items() if code.startswith(name)), _DAMAGED)
            raise StoreError(f"The store {self.path} can't be used: {error}. {advice}") from error


class StoredRun:
    """A run in a store, held by this driver alone until it is closed."""

    def __init__(self, store: Store, run_id: str) -> None:
        self.store, self.run_id, self._driver = store, run_id, os.urandom(16).hex()
        self._unwritten: list[Event] = []
        self.opening: Any = None  # how the run was last started
        self.crew: str | None = None
        self.session: str | None = None
        with store._explained():
            self._lock = store._hold(self._driver)
        try:
            with store._writing() as db:
                found = db.execute("SELECT driver, crew, session, opening FROM runs WHERE id = ?", (run_id,))
                for driver, crew, session, opening in found:
                    store._take_over(run_id, driver)
                    self.crew, self.session, self.opening = crew, session, json.loads(opening)
                db.execute("UPDATE runs SET driver = ? WHERE id = ?", (self._driver, run_id))
                self.outcomes = dict(db.execute("SELECT key, outcome FROM calls WHERE run = ?", (run_id,)))
        except BaseException:
            self.close()
            raise

    def begin(self, crew: str, session: str | None, opening: Any) -> None:
        with self.store._writing() as db:
            for (driver,) in db.execute("SELECT driver FROM runs WHERE id = ?", (self.run_id,)).fetchall():
                if driver != self._driver:  # two drivers both found the id unused
                    self.store._take_over(self.run_id, driver)
            row = (self.run_id, crew, session, time.time(), json.dumps(opening), self._driver)
            db.execute("INSERT OR REPLACE INTO runs VALUES (?, ?, 'running', ?, ?, ?, ?)", row)
            db.execute("DELETE FROM events WHERE run = ?", (self.run_id,))

    def write(self, outcomes: dict[str, str | None], events: list[Event]) -> None:
        """Keep calls' outcomes and events in one transaction. An outcome of `None` is erased."""
        rows = [(self.run_id, json.dumps(dump_event(event))) for event in events if not isinstance(event, TextDelta)]
        with self.store._writing() as db:
            for key, outcome in outcomes.items():
                if outcome is None:
                    db.execute("DELETE FROM calls WHERE run = ? AND key = ?", (self.run_id, key))
                else:
                    db.execute("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", (self.run_id, key, outcome))
            db.executemany("INSERT INTO events VALUES (NULL, ?, ?)", rows)

    def add_event(self, event: Event) -> None:
        """Events wait for the next write, so that each call costs one transaction."""
        if not isinstance(event, TextDelta):
            self._unwritten.append(event)

    def record(self, key: str, outcome: str) -> None:
        self._write("INSERT OR REPLACE INTO calls VALUES (?, ?, ?)", self.run_id, key, outcome)

    def erase(self, key: str) -> None:
        self._write("DELETE FROM calls WHERE run = ? AND key = ?", self.run_id, key)

    def end(self, event: RunFinished) -> None:
        self.add_event(event)
        sql = "UPDATE runs SET status = ?, updated = ? WHERE id = ?"
        self._write(sql, event.status, time.time(), self.run_id)

    def close(self) -> None:
        self._lock.close()
        self.store._lock_file(self._driver).unlink(missing_ok=True)

    def _write(self, sql: str, *values: Any) -> None:
        rows = [(self.run_id, json.dumps(dump_event(event))) for event in self._unwritten]
        with self.store._writing() as db:
            db.execute(sql, values)
            db.executemany("INSERT INTO events VALUES (NULL, ?, ?)", rows)
        self._unwritten.clear()
