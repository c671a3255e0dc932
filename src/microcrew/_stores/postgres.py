"""A store's database on a PostgreSQL server, in the schema `microcrew`."""

from __future__ import annotations

import logging
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from microcrew._stores.database import TABLES, VERSION, T, Transaction, check_version
from microcrew._stores.migrations import FROM_FORMAT_2
from microcrew.errors import StoreError

PATIENCE = 60.0  # seconds to wait for a server that has gone away
GRACE = 5.0  # seconds after an outage in which nobody is taken for dead, so that all can come back
MAX_CONNECTIONS = 8

# With an `@` or a `/` of the password left bare, a part of it would be taken for the host, and shown.
_ADDRESS = re.compile(r"postgres(?:ql)?(?:\+\w+)?(://(?![^/@]*\?\w+=.*@)(?:[^/@]*@)?([^@?]*)(?:\?.*)?)", re.IGNORECASE)

# Both ends notice within about twenty seconds that the other's machine has gone.
_CLIENT_DEFAULTS = {"connect_timeout": 10, "keepalives_idle": 5, "keepalives_interval": 5, "tcp_user_timeout": 20_000}
_SERVER_SETTINGS = (
    "SET search_path = microcrew; SET default_transaction_isolation = 'read committed';"
    " SET tcp_keepalives_idle = 5; SET tcp_keepalives_interval = 5; SET tcp_user_timeout = 20000"
)

# During an outage the pool would report each of its attempts. `transact` reports the outage.
logging.getLogger("psycopg.pool").addFilter(lambda record: "microcrew" not in record.getMessage())

_shared: dict[tuple[int, str], PostgreSQL] = {}
_sharing = threading.RLock()


def connect(address: str) -> PostgreSQL:
    """A process has one pool for an address, however many runs open a store there. Each of them closes it once."""
    key = (os.getpid(), address)
    with _sharing:
        if key not in _shared or not _shared[key].users:
            _shared[key] = PostgreSQL(address)
        _shared[key].users += 1
        return _shared[key]


class PostgreSQL:
    """A driver is alive while the server has a connection under its name."""

    def __init__(self, address: str) -> None:
        self.name, settings = _parse(address)
        self.driver = os.urandom(8).hex()
        self.users = 0
        self.outage = 0.0  # when the server was last known to be away
        self._closed = threading.Event()
        self._room = threading.Semaphore(MAX_CONNECTIONS)  # so that a wait for a busy pool is not taken for an outage
        settings = _CLIENT_DEFAULTS | settings | {"application_name": f"microcrew {self.driver}"}
        try:
            with psycopg.connect(**settings) as connection:
                self._prepare(connection)
        except psycopg.Error as error:
            raise self._explain(error) from None
        self._pool = ConnectionPool(
            kwargs=settings | {"autocommit": True},
            name="microcrew",
            configure=_configure,
            min_size=2,
            max_size=MAX_CONNECTIONS,
            reconnect_timeout=0.5,  # `transact` asks again, and the pool's own pauses would outgrow GRACE
            open=True,
        )
        threading.Thread(target=self._stay_connected, name="microcrew-store", daemon=True).start()

    def _prepare(self, connection: psycopg.Connection) -> None:
        _configure(connection)
        sql = _Transaction(self, connection)
        sql.lock("format")
        tables = [name for (name,) in sql.execute("SELECT tablename FROM pg_tables WHERE schemaname = 'microcrew'")]
        if not tables:
            if not sql.execute("SELECT 1 FROM pg_namespace WHERE nspname = 'microcrew'"):  # or it needs no right to
                sql.execute("CREATE SCHEMA microcrew")
            for statement in (*TABLES, f"CREATE TABLE format AS SELECT {VERSION} AS version"):
                sql.execute(statement.format(serial="BIGSERIAL PRIMARY KEY", keys_only=""))
        elif "format" not in tables:
            raise StoreError(f"The schema `microcrew` of {self.name} is another program's. Give another database.")
        ((version,),) = sql.execute("SELECT version FROM format")
        check_version(self.name, version)
        if version < VERSION:
            for statement in FROM_FORMAT_2:
                sql.execute(statement)
            sql.execute("UPDATE format SET version = ?", VERSION)
        ((uptime,),) = sql.execute("SELECT now() - pg_postmaster_start_time()")
        self.outage = time.time() - uptime.total_seconds()

    def transact(self, work: Callable[[Transaction], T], *, writes: bool = True) -> T:
        deadline = time.monotonic() + PATIENCE
        while not self._closed.is_set():
            try:
                with self._room, self._pool.connection(timeout=0.5) as connection:
                    if not writes:
                        return work(_Transaction(self, connection))
                    with connection.transaction():
                        return work(_Transaction(self, connection))
            except psycopg.Error as error:
                if not _passes(error) or time.monotonic() > deadline:
                    raise self._explain(error) from None
                if time.time() > self.outage + GRACE:
                    logging.getLogger("microcrew").warning("The store %s does not answer. Waiting for it.", self.name)
                self.outage = time.time()
                time.sleep(0.05)
            except (ValueError, KeyError) as error:
                raise StoreError(f"The store {self.name} can't take or give back a value: {error}") from error
        raise StoreError(f"The store {self.name} is closed. Open it again.")

    def _stay_connected(self) -> None:
        """Come back after an outage even with nothing to write, or a run in a long call would be taken over."""
        while not self._closed.wait(1):
            with suppress(StoreError):
                self.transact(lambda sql: sql.execute("SELECT 1"), writes=False)

    def close(self) -> None:
        with _sharing:
            self.users -= 1
            if not self.users:
                self._closed.set()
                self._pool.close()

    def _explain(self, error: psycopg.Error) -> StoreError:
        reason = str(error).strip().partition("\n")[0]
        advice = "Check that the server is running, and that the address's user may create and write a schema there."
        return StoreError(f"The store {self.name} can't be used: {reason}. {advice}")


class _Transaction:
    def __init__(self, database: PostgreSQL, connection: psycopg.Connection) -> None:
        self._database, self._cursor = database, connection.cursor()

    def execute(self, statement: str, *values: Any) -> list[Any]:
        self.change(statement, *values)
        rows = self._cursor.fetchall() if self._cursor.description else []
        return [tuple(map(_unescaped, row)) for row in rows]

    def change(self, statement: str, *values: Any) -> int:
        return self._cursor.execute(statement.replace("?", "%s"), list(map(_escaped, values))).rowcount

    def execute_many(self, statement: str, rows: Iterable[Sequence[Any]]) -> None:
        if escaped := [list(map(_escaped, row)) for row in rows]:
            self._cursor.executemany(statement.replace("?", "%s"), escaped)

    def lock(self, name: str, *, shared: bool = False) -> None:
        function = "pg_advisory_xact_lock_shared" if shared else "pg_advisory_xact_lock"
        self.execute(f"SELECT {function}(hashtextextended(?, 0))", f"microcrew {name}")

    def is_alive(self, driver: str, since: float) -> bool:
        outage = self._database.outage
        if driver == self._database.driver or since < outage < time.time() < outage + GRACE:
            return True
        self.execute("SELECT pg_stat_clear_snapshot()")
        return bool(self.execute("SELECT 1 FROM pg_stat_activity WHERE application_name = ?", f"microcrew {driver}"))


def _parse(address: str) -> tuple[str, dict[str, Any]]:
    """A name without the password, and the settings. The driver's own errors would quote the address."""
    if match := _ADDRESS.fullmatch(address.strip()):
        with suppress(psycopg.Error, ValueError):
            return f"postgresql://{match[2]}", conninfo_to_dict(f"postgresql{match[1]}")
    raise StoreError(
        "A store is a file's path, or a string like postgresql://user:password@host:5432/database. "
        "In a password, write @ as %40, / as %2F and % as %25."
    )


def _configure(connection: psycopg.Connection) -> None:
    connection.execute(_SERVER_SETTINGS)


def _passes(error: psycopg.Error) -> bool:
    """Whether it is a lost connection, a server that is stopping or starting, or a deadlock."""
    return isinstance(error, psycopg.OperationalError) and (error.sqlstate or "08")[:2] in ("08", "40", "57")


def _escaped(value: Any) -> Any:
    """PostgreSQL's text holds no NUL, which a person's message may."""
    return value.replace("\x02", "\x022").replace("\x00", "\x020") if isinstance(value, str) else value


def _unescaped(value: Any) -> Any:
    return value.replace("\x020", "\x00").replace("\x022", "\x02") if isinstance(value, str) else value
