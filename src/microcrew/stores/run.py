"""A stored run, in the hands of its one driver."""

from __future__ import annotations

import json
import threading
import time
from typing import Any

from microcrew.records.events import Event, ModelFinished, RunFinished, TextDelta, dump_event
from microcrew.records.usage import Usage
from microcrew.records.values import adapter, jsonable
from microcrew.stores.claims import AlreadyRunning, Claims, run_line
from microcrew.stores.database import Transaction
from microcrew.stores.pieces import Packer, delete_pieces, unpack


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
