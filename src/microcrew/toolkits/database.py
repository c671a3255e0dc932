"""The SQLite file behind `Tasks`, `Memory` and `Documents`, in which each has tables with a version of their own."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from microcrew._files import create_private
from microcrew.errors import StoreError


class Database:
    """One toolkit's part of a file. The statements of its `schema` run at the first use."""

    def __init__(self, path: str | Path, name: str, version: int, schema: list[str]) -> None:
        self.path, self.name, self.version, self.schema = Path(path).expanduser().absolute(), name, version, schema

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        """One transaction on a connection of its own, so that threads and processes take turns."""
        try:
            create_private(self.path)
            with closing(sqlite3.connect(self.path, timeout=30)) as db, db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("CREATE TABLE IF NOT EXISTS toolkit_formats (name TEXT PRIMARY KEY, version INTEGER)")
                found = db.execute("SELECT version FROM toolkit_formats WHERE name = ?", (self.name,)).fetchone()
                if not found:
                    for statement in self.schema:
                        db.execute(statement)
                    db.execute("INSERT INTO toolkit_formats VALUES (?, ?)", (self.name, self.version))
                elif found[0] > self.version:
                    raise StoreError(
                        f"{self.path} holds {self.name} in format {found[0]}, and this microcrew reads "
                        f"format {self.version}. Upgrade microcrew."
                    )
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StoreError(
                f"Can't keep {self.name} in {self.path}: {error}. Check the file, or name another."
            ) from None
