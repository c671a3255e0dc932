"""Where toolkits keep data: a folder for each user, and an SQLite file in which each toolkit has its own tables."""

from __future__ import annotations

import hashlib
import re
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from contextvars import ContextVar
from pathlib import Path

from microcrew._files import create_private
from microcrew.errors import StoreError

current_user: ContextVar[str | None] = ContextVar("current_user", default=None)  # whom the service has identified


def users_folder(folder: Path) -> Path:
    """The identified user's own part of a folder, or else all of it. It is hidden, so no other toolkit reads it."""
    if (user := current_user.get()) is None:
        return folder
    name = re.sub(r"[^a-z0-9]+", "-", str(user).lower())[:40]
    return folder / ".users" / f"{name}-{hashlib.sha256(ascii(user).encode()).hexdigest()[:24]}"


class Database:
    """One toolkit's part of a file. The statements of its `schema` run at the first use."""

    def __init__(self, path: str | Path, name: str, version: int, schema: list[str], shared: bool = True) -> None:
        self.shared = shared
        self.path, self.name, self.version, self.schema = Path(path).expanduser().absolute(), name, version, schema

    @contextmanager
    def open(self) -> Iterator[sqlite3.Connection]:
        """One transaction on a connection of its own, so that threads and processes take turns."""
        path = self.path if self.shared else users_folder(self.path.parent) / self.path.name
        try:
            create_private(path)
            with closing(sqlite3.connect(path, timeout=30)) as db, db:
                db.execute("BEGIN IMMEDIATE")
                db.execute("CREATE TABLE IF NOT EXISTS toolkit_formats (name TEXT PRIMARY KEY, version INTEGER)")
                found = db.execute("SELECT version FROM toolkit_formats WHERE name = ?", (self.name,)).fetchone()
                if not found:
                    for statement in self.schema:
                        db.execute(statement)
                    db.execute("INSERT INTO toolkit_formats VALUES (?, ?)", (self.name, self.version))
                elif found[0] > self.version:
                    raise StoreError(
                        f"{path} holds {self.name} in format {found[0]}, and this microcrew reads "
                        f"format {self.version}. Upgrade microcrew."
                    )
                yield db
        except (sqlite3.Error, OSError) as error:
            raise StoreError(f"Can't keep {self.name} in {path}: {error}. Check the file, or name another.") from None
