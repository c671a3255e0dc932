"""Whose turn it is, across processes. Claims on a name stand in line, and the first whose driver is alive holds it."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from microcrew.records.errors import StoreError
from microcrew.stores.database import Database, Transaction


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
