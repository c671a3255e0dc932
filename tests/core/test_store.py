import datetime
import os
import resource
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest
from pydantic import SecretStr

from microcrew import Agent, Crew, GraphError, RunError, Store, StoreError, step, tool
from microcrew.testing import ScriptedLLM, call


@pytest.fixture
def path(tmp_path):
    return tmp_path / "deep er" / "runs?.db"


def simple(path, reply="ok"):
    with Crew("simple", llm=ScriptedLLM(lambda request: reply), store=path, verbose=False) as crew:
        Agent("a", "", "Go.")
    return crew


def sql(path, statement):
    with closing(sqlite3.connect(path, isolation_level=None)) as db:
        return db.execute(statement).fetchall()


def test_runs_are_listed_and_deleted(path):
    for run_id in ("first", "second"):
        simple(path).run("hi", run_id=run_id, session="s")
    with Store(path) as store:
        assert [(run.run_id, run.crew, run.status) for run in store.runs()] == [
            ("second", "simple", "done"),
            ("first", "simple", "done"),
        ]
        assert store.events("first")[-1].output == "ok"
        store.delete("first")
        with pytest.raises(StoreError, match="no run 'first'"):
            store.events("first")
    for table in ("calls", "events", "turns"):
        assert sql(path, f"SELECT DISTINCT run FROM {table}") == [("second",)]
    assert (sql(path, "PRAGMA journal_mode"), sql(path, "PRAGMA user_version")) == ([("wal",)], [(3,)])


def test_a_run_has_one_driver_at_a_time(path):
    def meanwhile():
        with Store(path) as store:
            assert store.runs()[0].status == "running"
            with pytest.raises(StoreError, match="already running"):
                store.delete("one")
        with pytest.raises(StoreError, match="already running"):
            simple(path).run(run_id="one")
        return simple(path).run(run_id="two").output

    with Crew(store=path, verbose=False) as crew:
        step(meanwhile)
    assert crew.run(run_id="one").output == "ok"


def test_several_processes_share_a_new_store(path):
    code = (
        "import sys; from microcrew import Crew, step\n"
        "with Crew(store=sys.argv[1], verbose=False) as crew: step(lambda: 1, name='one')\n"
        "for _ in range(15): crew.run()"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code, path]) for _ in range(4)]
    assert [process.wait() for process in processes] == [0] * 4
    assert sql(path, "SELECT status, count(*) FROM runs GROUP BY 1") == [("done", 60)]


def test_the_store_grows_linearly_with_a_conversation(tmp_path):
    def size(rounds):
        llm = ScriptedLLM([call("page", n=n) for n in range(rounds)] + ["ok"])
        with Crew(llm=llm, store=tmp_path / f"{rounds}.db", verbose=False) as crew:
            Agent("a", "", "Read.", tools=tool(lambda n: "x" * 2000, name="page"), max_rounds=200)
        crew.run()
        return crew.store.stat().st_size

    assert size(100) < 2.1 * size(50)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: path.write_text("notes " * 500), "damaged or is no store"),
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: sql(path, "PRAGMA user_version = 4"), "Upgrade microcrew"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "another program's"),
    ],
)
def test_a_damaged_newer_or_foreign_store_is_refused_and_left_alone(path, spoil, message):
    simple(path).run()
    spoil(path)
    before, crew = path.read_bytes(), simple(path)
    with pytest.raises(StoreError, match=message):
        crew.run()
    assert (path.read_bytes(), crew.llm.requests) == (before, [])


def test_a_full_disk_stops_the_run_and_loses_nothing(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill_the_disk(request):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
        return os.urandom(500_000).hex()

    with Crew(llm=ScriptedLLM(["A", fill_the_disk, "C"]), store=path, verbose=False) as crew:
        Agent("a", "", "Go.") >> Agent("b", "", "Go.") >> Agent("c", "", "Go.")
    try:
        with pytest.raises(RunError, match="disk.*full"):
            crew.run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert sql(path, "SELECT count(*) FROM calls") == [(1,)]
    assert crew.run(resume=crew.last_result).usage.requests == 1


@pytest.mark.parametrize("value", [object(), [iter("ab")], {"key": SecretStr("sk-123456")}])
def test_a_value_that_json_cannot_carry_names_its_step(path, value):
    with Crew(store=path, verbose=False) as crew:
        step(lambda: value, name="odd")
    with pytest.raises(RunError, match="the step 'odd' returned.*return annotation"):
        crew.run()


@pytest.mark.parametrize("value", [{1: "a"}, {"day": datetime.date(2020, 1, 1)}, {"n": float("nan")}])
def test_a_value_that_its_annotation_would_change_is_refused(path, value):
    def odd() -> dict:
        return value

    with Crew(store=path, verbose=False) as crew:
        step(odd)
    with pytest.raises(RunError, match="JSON would change it"):
        crew.run()


def test_an_input_that_json_cannot_carry_is_named(path):
    with pytest.raises(GraphError, match="input 'thing'"):
        simple(path).run({"thing": object()})


def test_broken_unicode_is_stored(path):
    assert simple(path, "a\ud83d").run("b\udc80", run_id="x", session="s").output == "a\ufffd"
    assert simple(path).run(run_id="x").usage.requests == 0
