"""What a store needs from a database, and the tables that it keeps there. docs/formats.md describes them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, TypeVar

from microcrew.records.errors import StoreError

T = TypeVar("T")

VERSION = 3
TABLES = (
    "CREATE TABLE runs (id TEXT PRIMARY KEY, crew TEXT, status TEXT, session TEXT, updated DOUBLE PRECISION,"
    " usage TEXT, attempt INTEGER, events INTEGER, ticket TEXT, opening TEXT, ending TEXT)",
    "CREATE TABLE calls (run TEXT, key TEXT, outcome TEXT, PRIMARY KEY (run, key))",
    "CREATE TABLE events (run TEXT, position INTEGER, event TEXT, PRIMARY KEY (run, position))",
    "CREATE TABLE turns (id {serial}, crew TEXT, session TEXT, run TEXT, said TEXT, answer TEXT,"
    " UNIQUE (crew, session, run))",
    "CREATE TABLE pieces (id TEXT PRIMARY KEY, text TEXT)",
    "CREATE TABLE uses (run TEXT, piece TEXT, PRIMARY KEY (run, piece)) {keys_only}",
    "CREATE TABLE claims (place {serial}, ticket TEXT UNIQUE, name TEXT, driver TEXT, since DOUBLE PRECISION,"
    " stop INTEGER)",
    "CREATE TABLE notes (key TEXT PRIMARY KEY, run TEXT, note TEXT, updated DOUBLE PRECISION)",
    "CREATE INDEX runs_by_session ON runs (session)",
    "CREATE INDEX runs_running ON runs (crew) WHERE status = 'running'",
    "CREATE INDEX turns_by_run ON turns (run)",
    "CREATE INDEX uses_by_piece ON uses (piece)",
    "CREATE INDEX notes_by_run ON notes (run)",
)


class Transaction(Protocol):
    """Takes SQL that every database understands, with `?` for each value."""

    def execute(self, statement: str, *values: Any) -> list[Any]: ...

    def change(self, statement: str, *values: Any) -> int:
        """How many rows the statement changed."""

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None: ...

    def lock(self, name: str, *, shared: bool = False) -> None:
        """Wait for other transactions that have locked this name, and keep them out until this one ends."""

    def is_alive(self, driver: str, since: float) -> bool:
        """Whether the driver that made a claim at that time still has the database open."""


class Database(Protocol):
    """Any thread may use it. Every failure is a `StoreError`."""

    name: str  # for people, with no password
    driver: str  # what others know this process by, for as long as it has the database open

    def transact(self, work: Callable[[Transaction], T], *, writes: bool = True) -> T:
        """Do `work` as one transaction. It is done again if the connection breaks, so it must be safe to repeat."""

    def close(self) -> None: ...


def check_version(name: str, version: int) -> None:
    if version > VERSION:
        raise StoreError(f"The store {name} has format {version}, newer than {VERSION}. Upgrade microcrew.")
