"""What only a store in a file has to survive: tools that open it, damage, and its earlier format."""

import json
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, suppress

import pytest

from microcrew import Agent, Crew, Store, StoreError
from microcrew.testing import ScriptedLLM
from tests.released import runs

FORMAT_1 = runs.HERE / "9ce542e" / "runs.sql.gz"

# Writes a call, lets "a tool" read every file in the folder, and does so again for each line that it is sent.
READER = """
import pathlib, sys
from microcrew import Store
from microcrew._stores import sqlite
sqlite.JOURNAL_MODE = sys.argv[2]
store = Store(sys.argv[1])
run = store.claim("run")
run.begin("crew", None, {})
for n in range(99):
    run.write({str(n): "1"}, [])
    for file in store.path.parent.iterdir():
        file.read_bytes()
    print(flush=True)
    input()
"""
WRITER = """
import sys
from microcrew import Store
for n in range(20):
    with Store(sys.argv[1]) as store:
        run = store.claim(f"{sys.argv[2]} {n}")
        run.begin("crew", None, {})
        for key in range(10):
            run.write({str(key): "1"}, [])
"""
# Is killed at the given statement of the migration.
MIGRATOR = """
import os, sqlite3, sys
from microcrew import Store
connect = sqlite3.connect
def watched(*args, **settings):
    db = connect(*args, **settings)
    db.set_trace_callback(lambda statement: statement.strip().startswith(sys.argv[2]) and os.kill(os.getpid(), 9))
    return db
sqlite3.connect = watched
Store(sys.argv[1])
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "runs.db"


@pytest.fixture
def old(path):
    runs.restore(FORMAT_1, path)
    return path


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


@pytest.mark.parametrize("mode", ["WAL", "DELETE"])
def test_a_tool_may_open_the_stores_files_and_a_kill_still_loses_nothing(path, mode, monkeypatch):
    monkeypatch.setattr("microcrew._stores.sqlite.JOURNAL_MODE", mode)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", READER, path, mode], **pipes) as process:
        try:
            for _ in range(4):
                process.stdout.readline()
                with Store(path) as store:
                    assert store.runs()[0].status == "running"
                assert sql(path, "PRAGMA integrity_check") == [("ok",)]  # a program that knows nothing of microcrew
                process.stdin.write(b"\n")
            process.stdout.readline()
        finally:
            process.kill()
    with Store(path) as store, closing(store.claim("run")) as run:
        assert len(run.outcomes) == 5
    assert [file.name for file in path.parent.iterdir()] == ["runs.db"]


def test_other_writers_damage_nothing_while_a_tool_keeps_opening_the_files(path):
    def read_all():
        while not done.is_set():
            for file in path.parent.iterdir():
                with suppress(FileNotFoundError):
                    file.open().close()

    done, written = threading.Event(), 0
    with Store(path) as store, closing(store.claim("here")) as run:
        run.begin("crew", None, {})
        tool = threading.Thread(target=read_all)
        tool.start()
        writers = [subprocess.Popen([sys.executable, "-c", WRITER, path, name]) for name in "ab"]
        try:
            while any(writer.poll() is None for writer in writers):
                run.write({str(written): "1"}, [])
                written += 1
        finally:
            done.set()
            tool.join()
    assert sql(path, "PRAGMA integrity_check") == [("ok",)]
    assert sql(path, "SELECT count(*) FROM calls") == [(400 + written,)]


def test_a_store_with_any_page_zeroed_is_refused_and_left_as_it_is(path):
    with Crew(llm=ScriptedLLM(lambda request: "ok"), store=path, verbose=False) as crew:
        Agent("a", "", "Go.")
    crew.run()
    whole = path.read_bytes()
    for start in range(0, len(whole), 4096):
        path.write_bytes(damaged := whole[:start] + bytes(4096) + whole[start + 4096 :])
        with pytest.raises(StoreError, match="damaged"):
            crew.run()
        assert path.read_bytes() == damaged
    assert len(crew.llm.requests) == 1


def test_the_file_shrinks_when_a_run_is_deleted(path):
    with Store(path) as store, closing(store.claim("run")) as run:
        run.begin("crew", None, {"inputs": list(range(200_000))})
    full = path.stat().st_size
    with Store(path) as store:
        store.delete("run")
    assert path.stat().st_size < full / 10


@pytest.mark.parametrize("at", ["INSERT INTO events", "COMMIT", "VACUUM"])
def test_a_migration_that_is_killed_loses_nothing(old, at):
    calls = dict(sql(old, "SELECT key, outcome FROM calls WHERE run = 'approval'"))
    kinds = [json.loads(text)["kind"] for (text,) in sql(old, "SELECT event FROM events WHERE run = 'approval'")]
    turns = sql(old, "SELECT said, answer FROM turns")
    assert subprocess.run([sys.executable, "-c", MIGRATOR, old, at]).returncode == -signal.SIGKILL
    with Store(old) as store, closing(store.claim("approval")) as run:
        assert run.outcomes == calls
        assert [event.kind for event in store.events("approval")] == kinds
        assert [(turn.said, turn.answer) for turn in store.turns("chat", "ada")] == turns
        assert store.state("approval").end.questions
        assert store.runs(run_id="chat")[0].usage.requests == 1


def test_a_store_is_not_migrated_under_an_earlier_release_that_is_running(old):
    sql(old, "UPDATE runs SET driver = 'abc' WHERE id = 'approval'")
    with closing(sqlite3.connect(f"{old}-lock-abc", isolation_level=None)) as driver:
        driver.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
        with pytest.raises(StoreError, match="earlier microcrew is running 'approval'"):
            Store(old)
    with Store(old) as store:
        assert store.runs(run_id="approval")[0].status == "paused"
