"""A real PostgreSQL server on a loopback port, emptied for each test."""

import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

PASSWORD = "hunter2-Qx7"


class PostgresServer:
    def __init__(self, pg_ctl, fsync=False):
        self.pg_ctl, self.fsync = pg_ctl, fsync
        self.folder = Path(tempfile.mkdtemp(prefix="microcrew-postgres-"))
        self.user = "nobody" if os.geteuid() == 0 else None  # the server refuses to run as root
        self.uses = 0
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def __enter__(self):
        (self.folder / "password").write_text(PASSWORD)
        if self.user:
            shutil.chown(self.folder, self.user)
        self._control("init", "-o", "--username=crew --pwfile=password --auth=scram-sha-256 --encoding=UTF8 --no-sync")
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self.folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c fsync={self.fsync}"
        self._control("start", "-l", "log", "-o", options)

    def crash(self):
        self._control("stop", "-m", "immediate")

    def address(self, database):
        return f"postgresql://crew:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def emptied(self):
        """An address with no store behind it. Each differs, so that no connections of an earlier test are reused."""
        import psycopg

        self.uses += 1
        with psycopg.connect(self.address("postgres")) as connection:
            connection.execute("DROP SCHEMA IF EXISTS microcrew CASCADE")
        return self.address(f"postgres?application_name=test{self.uses}")

    def _control(self, *arguments):
        command = [self.pg_ctl, "-D", "data", "-s", *arguments]
        subprocess.run(command, cwd=self.folder, user=self.user, check=True, stdout=subprocess.DEVNULL)


@pytest.fixture(scope="session")
def postgres_server(program):
    with PostgresServer(program("pg_ctl")) as server:
        yield server


@pytest.fixture
def postgres(postgres_server):
    """The address of an empty database."""
    return postgres_server.emptied()


@pytest.fixture(params=["sqlite", "postgres"])
def place(request, tmp_path):
    """Where a store can be opened, by several processes: each kind of database in turn."""
    return str(tmp_path / "runs.db") if request.param == "sqlite" else request.getfixturevalue("postgres")
