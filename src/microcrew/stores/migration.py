"""Bringing an SQLite store of format 1 to format 2. All of it happens in one transaction."""

from __future__ import annotations

import json
import sqlite3
from contextlib import closing
from pathlib import Path
from typing import Any

from microcrew.records.codec import adapter
from microcrew.records.errors import StoreError
from microcrew.records.usage import Usage
from microcrew.stores.database import Transaction
from microcrew.stores.pieces import Packer
from microcrew.stores.run import dump_usage

_OLD_TABLES = ("runs", "calls", "events", "turns")


def set_aside(sql: Transaction, path: Path) -> None:
    for run_id, driver in sql.execute("SELECT id, driver FROM runs WHERE driver IS NOT NULL"):
        lock = Path(f"{path}-lock-{driver if driver.isalnum() else ''}")
        if _is_held(lock):
            raise StoreError(
                f"An earlier microcrew is running {run_id!r} in the store {path}, so the store can't be brought to "
                "the new format yet. Wait for that run, or stop it."
            )
        lock.unlink(missing_ok=True)
    for index in ("runs_by_session", "turns_by_run"):
        sql.execute(f"DROP INDEX {index}")
    for table in _OLD_TABLES:
        sql.execute(f"ALTER TABLE {table} RENAME TO old_{table}")


def copy_over(sql: Transaction) -> None:
    for *listed, opening in sql.execute("SELECT id, crew, status, session, updated, opening FROM old_runs"):
        _copy_run(sql, listed, opening)
    sql.execute("INSERT INTO turns SELECT * FROM old_turns")
    for table in _OLD_TABLES:
        sql.execute(f"DROP TABLE old_{table}")


def _copy_run(sql: Transaction, listed: list[Any], opening: str) -> None:
    run_id = listed[0]
    packer = Packer(run_id)
    for key, outcome in sql.execute("SELECT key, outcome FROM old_calls WHERE run = ?", run_id):
        sql.execute("INSERT INTO calls VALUES (?, ?, ?)", run_id, key, packer.pack(outcome))
    usage, ending = Usage(), None
    ids = sql.execute("SELECT id FROM old_events WHERE run = ? ORDER BY id", run_id)
    for position, (event_id,) in enumerate(ids):
        ((text,),) = sql.execute("SELECT event FROM old_events WHERE id = ?", event_id)  # singly: they can be large
        event, packed = json.loads(text), packer.pack(text)
        sql.execute("INSERT INTO events VALUES (?, ?, ?)", run_id, position, packed)
        if event["kind"] == "model_finished":
            usage += adapter(Usage).validate_python(event["reply"]["usage"])
        elif event["kind"] == "run_finished":
            ending = packed
    sql.execute(
        "INSERT INTO runs VALUES (?, ?, ?, ?, ?, ?, 1, ?, NULL, ?, ?)",
        *(*listed, dump_usage(usage), len(ids), packer.pack(opening), ending),
    )
    packer.save(sql)


def _is_held(lock: Path) -> bool:
    """In format 1, a run's driver keeps an empty database of its own locked."""
    try:
        with closing(sqlite3.connect(f"{lock.as_uri()}?mode=ro", timeout=0, uri=True)) as db:
            db.execute("SELECT * FROM sqlite_master")
    except sqlite3.OperationalError as error:
        return error.sqlite_errorname == "SQLITE_BUSY"
    return False
