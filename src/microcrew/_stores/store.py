"""`Store`: runs with their calls and events, and the turns of sessions."""

from __future__ import annotations

import json
import os
import re
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any, Self

from microcrew._core.history import Turn
from microcrew._messages import Usage
from microcrew._stores.database import Database, Transaction, unpack
from microcrew._stores.runs import AlreadyRunning, Claims, StoredRun, load_usage
from microcrew._stores.sqlite import SQLite
from microcrew._values import adapter, jsonable
from microcrew.errors import StoreError, require
from microcrew.events import Event, RunFinished, load_event

MAX_TURNS_IN_MEMORY = 10_000  # of all the sessions of a crew that has no store
_TURNS_AT_ONCE = 16
_EVENTS_AT_ONCE = 2000  # so that a long read keeps no writer waiting
# One slash is enough, since `Path` drops the second.
_ADDRESS = re.compile(r"^\W*postgres[\w+]*:[/\\]|\w\w://|\bpassword\s*=|^\s*(host|dbname)=\S+ \w+=", re.IGNORECASE)
_RUNS = "runs LEFT JOIN claims USING (ticket)"
_INFO = "id, crew, status, session, updated, usage, driver, since"


@dataclass(frozen=True)
class RunInfo:
    """A stored run. Besides a result's statuses it can be `running`, or `interrupted` if its process died."""

    run_id: str
    crew: str
    status: str
    session: str | None
    updated: float
    usage: Usage = field(default_factory=Usage)  # of all its attempts


@dataclass(frozen=True)
class RunState:
    """How a stored run began and ended, without the events between."""

    info: RunInfo
    attempt: int  # counts the times that it was started
    opening: Any
    end: RunFinished | None


def is_address(place: object) -> bool:
    """Whether it is meant for a database server, even in a wrong form: a file must never be named after a password."""
    return bool(_ADDRESS.search(str(place)))


class Store:
    """An SQLite file, or a `postgresql://` address. With `None` it lives in memory.

    Threads and processes may share one. Every method blocks.
    """

    def __init__(self, path: str | os.PathLike[str] | None) -> None:
        self._address = str(path) if is_address(path) else None
        self.path = None if path is None or self._address else Path(path).expanduser().resolve()
        self._opening = threading.Lock()
        self._open()

    def _open(self) -> None:
        database: Database
        if self._address:
            require("psycopg_pool", "postgres")
            from microcrew._stores.postgres import connect

            database = connect(self._address)
        else:
            database = SQLite(self.path)
        self.name = database.name
        self._claims = Claims(database)
        self._process = os.getpid()
        self._close = weakref.finalize(self, _close_own, database, self._process)

    @property
    def claims(self) -> Claims:
        """For the service: lines to wait in, and word for another process's run."""
        with self._opening:
            if self._process != os.getpid() and (self.path or self._address):
                self._open()  # a forked process can't share its parent's connections
        return self._claims

    @property
    def _database(self) -> Database:
        return self.claims.database

    def __repr__(self) -> str:
        return f"Store({self.name!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Give up its connections. A `with` block does this too."""
        self._close()

    def claim(self, run_id: str) -> StoredRun:
        """Become the run's one driver, until the claim is closed."""
        return StoredRun(self.claims, run_id)

    def runs(self, session: str | None = None, *, run_id: str | None = None) -> list[RunInfo]:
        """The stored runs, newest first: all, or those with this session or id."""
        wanted = {column: value for column, value in (("session", session), ("id", run_id)) if value is not None}
        where = " AND ".join(["true", *(f"{column} = ?" for column in wanted)])

        def work(sql: Transaction) -> list[RunInfo]:
            rows = sql.execute(f"SELECT {_INFO} FROM {_RUNS} WHERE {where} ORDER BY updated DESC", *wanted.values())
            return [_info(sql, row) for row in rows]

        return self._database.transact(work, writes=False)

    def state(self, run_id: str) -> RunState | None:
        return self._latest_state("id = ?", run_id)

    def latest(self, crew: str, session: str) -> RunState | None:
        """The state of the session's run that last began or ended."""
        return self._latest_state("crew = ? AND session = ?", crew, session)

    def _latest_state(self, where: str, *values: str) -> RunState | None:
        def work(sql: Transaction) -> RunState | None:
            columns = f"attempt, opening, ending, {_INFO}"
            rows = sql.execute(f"SELECT {columns} FROM {_RUNS} WHERE {where} ORDER BY updated DESC LIMIT 1", *values)
            if not rows:
                return None
            attempt, opening, ending, *info = rows[0]
            opening, ending = map(json.loads, unpack(sql, [opening, ending or "null"]))
            end: Any = ending and load_event(ending)
            return RunState(_info(sql, info), attempt, opening, end)

        return self._database.transact(work, writes=False)

    def events(self, run_id: str, start: int = 0) -> list[Event]:
        """The events of a run's latest attempt, which include what that replayed. Outputs come back as plain JSON."""
        found: list[Event] = []

        def next_page(sql: Transaction) -> list[Event]:
            statement = "SELECT event FROM events WHERE run = ? AND position >= ? ORDER BY position LIMIT ?"
            rows = sql.execute(statement, run_id, start + len(found), _EVENTS_AT_ONCE)
            if not rows and not sql.execute("SELECT 1 FROM runs WHERE id = ?", run_id):
                raise self._no_such_run(run_id)
            return [load_event(json.loads(text)) for text in unpack(sql, [text for (text,) in rows])]

        while True:
            page = self._database.transact(next_page, writes=False)
            found += page
            if len(page) < _EVENTS_AT_ONCE:
                return found

    def delete(self, run_id: str) -> None:
        """Remove a run, with its calls, events and session turn."""
        with closing(self.claim(run_id)) as run:
            if run.crew is None:
                raise self._no_such_run(run_id)
            run.delete()

    def delete_older_than(self, age: timedelta, *, paused: bool = False) -> list[str]:
        """Remove the runs that last began or ended so long ago, and return their ids.

        One that is running stays. So does one that waits for a person, unless `paused` is true.
        """
        cutoff = time.time() - age.total_seconds()
        deleted = []
        for run_id, status in self._read("SELECT id, status FROM runs WHERE updated < ? ORDER BY updated", cutoff):
            if status == "paused" and not paused:
                continue
            with suppress(AlreadyRunning), closing(self.claim(run_id)) as run:
                if self._read("SELECT 1 FROM runs WHERE id = ? AND updated < ?", run_id, cutoff):  # not resumed since
                    run.delete()
                    deleted.append(run_id)
        for (line,) in self._read("SELECT DISTINCT name FROM claims WHERE since < ?", cutoff):
            self.claims.head_of(line)  # removes what dead processes left there
        never_begun = "DELETE FROM notes WHERE updated < ? AND NOT EXISTS (SELECT 1 FROM runs WHERE id = notes.run)"
        self._database.transact(lambda sql: sql.execute(never_begun, cutoff))
        return deleted

    def turns(self, crew: str, session: str) -> list[Turn]:
        """A session's turns, oldest first. `crew` is the crew's name, which is "crew" unless it was given one."""
        return list(self.latest_turns(crew, session))[::-1]

    def delete_session(self, crew: str, session: str) -> None:
        """Forget a conversation: its turns, and its runs with all that they hold."""
        for (run_id,) in self._read("SELECT id FROM runs WHERE session = ? AND crew = ?", session, crew):
            self.delete(run_id)
        statement = "DELETE FROM turns WHERE crew = ? AND session = ?"
        self._database.transact(lambda sql: sql.execute(statement, crew, session))

    def latest_turns(self, crew: str, session: str) -> Iterator[Turn]:
        """Newest first, and read only as they are asked for."""
        statement = (
            "SELECT id, run, said, answer, detail FROM turns WHERE crew = ? AND session = ? AND id < ?"
            " ORDER BY id DESC LIMIT ?"
        )
        before = 2**62
        while rows := self._read(statement, crew, session, before, _TURNS_AT_ONCE):
            for _, run_id, said, answer, detail in rows:
                fields = {"run_id": run_id, "said": said, "answer": answer, **json.loads(detail or "{}")}
                yield adapter(Turn).validate_python(fields) if detail else Turn(**fields)
            before = rows[-1][0]

    def add_turn(self, crew: str, session: str, turn: Turn) -> None:
        """A run has one turn, which keeps its place if the run ends again."""
        rest = {name: getattr(turn, name) for name in ("status", "attachments", "calls", "compacted")}
        detail = None if turn == Turn(turn.run_id, turn.said, turn.answer) else json.dumps(jsonable(rest))

        def work(sql: Transaction) -> None:
            sql.execute(
                "INSERT INTO turns (crew, session, run, said, answer, detail) VALUES (?, ?, ?, ?, ?, ?)"
                " ON CONFLICT (crew, session, run)"
                " DO UPDATE SET said = excluded.said, answer = excluded.answer, detail = excluded.detail",
                *(crew, session, turn.run_id, turn.said, turn.answer, detail),
            )
            if not (self.path or self._address):
                sql.execute("DELETE FROM turns WHERE id <= (SELECT max(id) FROM turns) - ?", MAX_TURNS_IN_MEMORY)

        self._database.transact(work)

    def interrupted(self, crew: str, session: str) -> list[str]:
        """The ids of a session's runs whose process has died."""

        def work(sql: Transaction) -> list[str]:
            # Few runs are running, and a session may have many, so the session is not part of the query.
            rows = sql.execute(f"SELECT {_INFO} FROM {_RUNS} WHERE crew = ? AND status = 'running'", crew)
            runs = [_info(sql, row) for row in rows if row[3] == session]
            return [run.run_id for run in runs if run.status == "interrupted"]

        return self._database.transact(work, writes=False)

    def note(self, key: str) -> Any:
        """What `keep_note` was last given for this key, or `None`."""
        rows = self._read("SELECT note FROM notes WHERE key = ?", key)
        return json.loads(rows[0][0]) if rows else None

    def keep_note(self, key: str, run_id: str, note: Any) -> None:
        """For the service: a small JSON value that lasts as long as a run."""
        statement = (
            "INSERT INTO notes VALUES (?, ?, ?, ?)"
            " ON CONFLICT (key) DO UPDATE SET run = excluded.run, note = excluded.note, updated = excluded.updated"
        )
        self._database.transact(lambda sql: sql.execute(statement, key, run_id, json.dumps(note), time.time()))

    def orphans(self, crew: str, since: float) -> list[str]:
        """For the service: the runs that it began after that time, and so has notes on, whose process has died."""

        def work(sql: Transaction) -> list[str]:
            where = "crew = ? AND status = 'running' AND updated > ? AND id IN (SELECT run FROM notes)"
            runs = [_info(sql, row) for row in sql.execute(f"SELECT {_INFO} FROM {_RUNS} WHERE {where}", crew, since)]
            return [run.run_id for run in runs if run.status == "interrupted"]

        return self._database.transact(work, writes=False)

    def _read(self, statement: str, *values: Any) -> list[Any]:
        return self._database.transact(lambda sql: sql.execute(statement, *values), writes=False)

    def _no_such_run(self, run_id: str) -> StoreError:
        return StoreError(f"The store {self.name} has no run {run_id!r}. List its runs with `microcrew runs`.")


def _info(sql: Transaction, row: list[Any]) -> RunInfo:
    run_id, crew, status, session, updated, usage, driver, since = row
    if status == "running" and not (driver and sql.is_alive(driver, since)):
        status = "interrupted"
    return RunInfo(run_id, crew, status, session, updated, load_usage(usage))


def _close_own(database: Database, process: int) -> None:
    if process == os.getpid():
        database.close()
