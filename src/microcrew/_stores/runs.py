"""A stored run in the hands of its one driver, and the claims by which processes agree who that is."""

from __future__ import annotations

import json
import os
import threading
import time
from contextlib import suppress
from typing import Any

from microcrew._messages import Usage
from microcrew._stores.database import Database, Packer, Transaction, delete_pieces, unpack
from microcrew._values import adapter, jsonable
from microcrew.errors import StoreError
from microcrew.events import Event, ModelFinished, RunFinished, TextDelta, dump_event


class AlreadyRunning(StoreError):
    """Another driver has the run."""


class Claims:
    """A claim is known by its ticket. One that a dead process left is removed by whoever stands behind it."""

    def __init__(self, database: Database) -> None:
        self.database = database
        self._given_up: set[str] = set()  # tickets whose rows could not be deleted yet

    def line_up(self, name: str) -> tuple[str, bool]:
        """A ticket for the end of the line, and whether that is also its head."""
        ticket = os.urandom(8).hex()

        def work(sql: Transaction) -> bool:
            sql.lock(name)  # or a later place could be seen before an earlier one
            sql.execute(
                "INSERT INTO claims (ticket, name, driver, since) VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING",
                *(ticket, name, self.database.driver, time.time()),
            )
            return _head_of(sql, name) == ticket

        self._delete_given_up()
        try:
            return ticket, self.database.transact(work)
        except BaseException:
            self._given_up.add(ticket)
            raise

    def head_of(self, name: str) -> str | None:
        """The ticket whose turn it is."""
        self._delete_given_up()
        return self.database.transact(lambda sql: _head_of(sql, name))

    def give_up(self, ticket: str) -> None:
        self._given_up.add(ticket)
        with suppress(StoreError):
            self._delete_given_up()

    def ask_to_stop(self, run_id: str) -> None:
        """Leave word for the run's driver, which finds it in `asked_to_stop`."""
        statement = "UPDATE claims SET stop = 1 WHERE ticket = (SELECT ticket FROM runs WHERE id = ?)"
        self.database.transact(lambda sql: sql.execute(statement, run_id))

    def asked_to_stop(self) -> list[str]:
        """The ids of the runs that someone wants stopped."""
        self._delete_given_up()
        statement = "SELECT name FROM claims WHERE stop = 1 AND driver = ?"
        rows = self.database.transact(lambda sql: sql.execute(statement, self.database.driver), writes=False)
        return [name.removeprefix(run_line("")) for (name,) in rows]

    def _delete_given_up(self) -> None:
        if tickets := sorted(self._given_up.copy()):
            rows = [(ticket,) for ticket in tickets]
            self.database.transact(lambda sql: sql.execute_many("DELETE FROM claims WHERE ticket = ?", rows))
            self._given_up.difference_update(tickets)


def run_line(run_id: str) -> str:
    return f"run {run_id}"


def _head_of(sql: Transaction, name: str) -> str | None:
    line = sql.execute("SELECT ticket, driver, since FROM claims WHERE name = ? ORDER BY place", name)
    for ticket, driver, since in line:
        if sql.is_alive(driver, since):
            return str(ticket)
        sql.execute("DELETE FROM claims WHERE ticket = ?", ticket)
    return None


# A stored run, in the hands of its one driver.


class StoredRun:
    """`crew`, `session`, `opening` and `outcomes` are as the store held them when the run was claimed."""

    def __init__(self, claims: Claims, run_id: str) -> None:
        self.run_id = run_id
        self.crew: str | None = None
        self.session: str | None = None
        self.opening: Any = None  # how the run was last started
        self.outcomes: dict[str, str] = {}
        self._database, self._claims = claims.database, claims
        self._packer = Packer(run_id)
        self._lock = threading.Lock()
        self._attempt = self._events = 0
        self._usage = self._usage_before = Usage()
        self._ticket, is_first = claims.line_up(run_line(run_id))
        try:
            if not is_first:
                raise AlreadyRunning(
                    f"The run {run_id!r} is already running. Wait for it, stop it, or use another run_id."
                )
            self._database.transact(self._take_over)
        except BaseException:
            self.close()
            raise

    def _take_over(self, sql: Transaction) -> None:
        sql.execute("UPDATE runs SET ticket = ? WHERE id = ?", self._ticket, self.run_id)
        rows = sql.execute("SELECT crew, session, attempt, events, usage, opening FROM runs WHERE id = ?", self.run_id)
        if not rows:
            return
        self.crew, self.session, self._attempt, self._events, usage, opening = rows[0]
        self._usage = self._usage_before = load_usage(usage)
        self.opening = json.loads(unpack(sql, [opening])[0])
        packed = dict(sql.execute("SELECT key, outcome FROM calls WHERE run = ?", self.run_id))
        self.outcomes = dict(zip(packed, unpack(sql, list(packed.values())), strict=True))

    def begin(self, crew: str, session: str | None, opening: Any) -> None:
        """Start an attempt. Its events take the place of the last one's, since it replays all that still counts."""

        def work(sql: Transaction) -> None:
            statement = "INSERT INTO runs (id, ticket) VALUES (?, ?) ON CONFLICT DO NOTHING"
            sql.execute(statement, self.run_id, self._ticket)
            self._update(sql, columns)
            self._packer.save(sql)
            sql.execute("DELETE FROM events WHERE run = ?", self.run_id)

        with self._lock:
            columns = {
                "crew": crew,
                "session": session,
                "status": "running",
                "updated": time.time(),
                "usage": dump_usage(self._usage),
                "attempt": self._attempt + 1,
                "events": 0,
                "opening": self._packer.pack(json.dumps(opening)),
                "ending": None,
            }
            self._database.transact(work)
            self._packer.mark_saved()
            self._attempt, self._events = self._attempt + 1, 0
            self.crew, self.session = crew, session
            self.opening = None  # it may hold a large table, and has been read

    def write(self, outcomes: dict[str, str | None], events: list[Event]) -> None:
        """Keep calls' outcomes, by key, and events, in one transaction. An outcome of `None` is erased."""
        with self._lock:
            self._write(outcomes, events, {})

    def end(self, event: RunFinished) -> None:
        """The claim is kept, so that a call which ends late can still be written."""
        with self._lock:
            if event.usage.requests > self._usage.requests - self._usage_before.requests:  # Tools have started runs.
                self._usage = self._usage_before + event.usage
            columns = {"status": event.status, "updated": time.time(), "ending": self._pack(event)}
            self._write({}, [event], columns | {"usage": dump_usage(self._usage)})

    def delete(self) -> None:
        def work(sql: Transaction) -> None:
            sql.execute("DELETE FROM runs WHERE id = ?", self.run_id)
            for table in ("calls", "events", "turns", "notes"):
                sql.execute(f"DELETE FROM {table} WHERE run = ?", self.run_id)
            delete_pieces(sql, self.run_id)

        self._database.transact(work)

    def close(self) -> None:
        """Give up the claim."""
        self._claims.give_up(self._ticket)

    def _write(self, outcomes: dict[str, str | None], events: list[Event], columns: dict[str, Any]) -> None:
        events = [event for event in events if not isinstance(event, TextDelta)]
        event_rows = [(self.run_id, self._events + n, self._pack(event)) for n, event in enumerate(events)]
        kept = [(self.run_id, key, self._packer.pack(text)) for key, text in outcomes.items() if text is not None]
        erased = [(self.run_id, key) for key, text in outcomes.items() if text is None]
        paid = [event.reply.usage for event in events if isinstance(event, ModelFinished) and not event.reused]
        usage = sum(paid, self._usage)
        columns["events"] = self._events + len(events)
        if paid:
            columns["usage"] = dump_usage(usage)

        def work(sql: Transaction) -> None:
            self._update(sql, columns)
            self._packer.save(sql)
            sql.execute_many(
                "INSERT INTO calls VALUES (?, ?, ?) ON CONFLICT (run, key) DO UPDATE SET outcome = excluded.outcome",
                kept,
            )
            sql.execute_many("DELETE FROM calls WHERE run = ? AND key = ?", erased)
            sql.execute_many("INSERT INTO events VALUES (?, ?, ?) ON CONFLICT DO NOTHING", event_rows)

        self._database.transact(work)
        self._packer.mark_saved()
        self._events, self._usage = columns["events"], usage

    def _update(self, sql: Transaction, columns: dict[str, Any]) -> None:
        """Every write begins here, so a driver that was taken for dead and replaced can write nothing more."""
        changes = ", ".join(f"{column} = ?" for column in columns)
        statement = f"UPDATE runs SET {changes} WHERE id = ? AND ticket = ?"
        if not sql.change(statement, *columns.values(), self.run_id, self._ticket):
            raise AlreadyRunning(f"Another process has taken over the run {self.run_id!r}. Follow it there.")

    def _pack(self, event: Event) -> str:
        return self._packer.pack(json.dumps(dump_event(event)))


def dump_usage(usage: Usage) -> str:
    return json.dumps(jsonable(usage))


def load_usage(text: str) -> Usage:
    return adapter(Usage).validate_json(text)
