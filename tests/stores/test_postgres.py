"""What only a store on a server has to survive: restarts, and a password in its address."""

import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psycopg
import pytest

from microcrew import Agent, Crew, Store, StoreError
from microcrew.testing import ScriptedLLM, call
from tests.postgres_server import PASSWORD

CLAIMER = "import sys, microcrew; microcrew.Store(sys.argv[1]).claim('run')"


def test_a_call_that_ends_while_the_server_is_down_is_not_lost(postgres, postgres_server):
    effects = []
    restart = threading.Timer(0.5, postgres_server.start)

    def refund():
        """Refund."""
        effects.append("refund")
        postgres_server.crash()
        restart.start()

    with Crew(llm=ScriptedLLM([call("refund"), "Done."]), store=postgres, verbose=False) as crew:
        Agent("a", "", "Go.", tools=refund)
    try:
        assert crew.run(run_id="run").output == "Done."
    finally:
        restart.join()
    again = crew.run(run_id="run")
    assert (again.output, again.usage.requests, effects) == ("Done.", 0, ["refund"])


@pytest.mark.slow
def test_a_run_in_a_long_call_is_not_taken_over_after_a_restart(postgres, postgres_server):
    with Store(postgres) as store, closing(store.claim("run")) as run:
        run.begin("crew", None, {})
        postgres_server.crash()
        postgres_server.start()
        for pause in (0, 6):
            time.sleep(pause)
            other = subprocess.run([sys.executable, "-c", CLAIMER, postgres], capture_output=True, text=True)
            assert "already running" in other.stderr
        run.write({"key": "1"}, [])


def test_many_stores_of_one_process_share_their_connections(postgres):
    with ExitStack() as stack:
        stores = [stack.enter_context(Store(postgres)) for _ in range(150)]
        stores[0].close()
        assert stores[-1].runs() == []


def test_a_wait_for_a_free_connection_is_not_taken_for_an_outage(postgres, monkeypatch, caplog):
    monkeypatch.setattr("microcrew._stores.postgres.MAX_CONNECTIONS", 2)
    monkeypatch.setattr("microcrew._stores.postgres.GRACE", 0)
    with Store(postgres) as store, ThreadPoolExecutor(4) as threads:
        store.runs()
        caplog.clear()
        with psycopg.connect(postgres) as blocker:
            blocker.execute("LOCK TABLE microcrew.runs")
            listings = [threads.submit(store.runs) for _ in range(4)]
            time.sleep(1)
            assert not any(listing.done() for listing in listings)
        assert [listing.result() for listing in listings] == [[]] * 4
    assert "does not answer" not in caplog.text


def test_a_newer_store_is_refused(postgres):
    Store(postgres).close()
    with psycopg.connect(postgres) as connection:
        connection.execute("UPDATE microcrew.format SET version = 4")
    with pytest.raises(StoreError, match="Upgrade microcrew"):
        Store(postgres)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda address: address + "_missing", "does not exist"),
        (lambda address: address.replace(PASSWORD, PASSWORD + "x"), "password authentication failed"),
        (lambda address: address.replace(PASSWORD, f"a@{PASSWORD}"), "%40"),
        (lambda address: address.replace(PASSWORD, f"{PASSWORD}/a"), "%2F"),
        (lambda address: address.replace(PASSWORD, f"{PASSWORD}%zz"), "%25"),
        (lambda address: address.replace(f":{PASSWORD}", "") + f"?password={PASSWORD}x", "authentication failed"),
        (lambda address: address + "?nonsense=1", "a string like postgresql://"),
        (lambda address: address.replace("postgresql", "mysql"), "a string like postgresql://"),
        (lambda address: f"jdbc:{address}", "a string like postgresql://"),
        (lambda address: f'"{address}"', "a string like postgresql://"),
        (lambda address: f"host=127.0.0.1 user=crew password={PASSWORD}", "a string like postgresql://"),
        (Path, "a string like postgresql://"),
    ],
)
def test_a_bad_address_is_explained_without_its_password(postgres_server, spoil, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(StoreError, match=cause) as caught:
        Store(spoil(postgres_server.address("postgres")))
    assert PASSWORD not in "".join(traceback.format_exception(caught.value))
    assert not list(tmp_path.iterdir())


def test_nothing_that_a_run_shows_holds_the_password(postgres, tmp_path, capsys):
    with Crew(llm=ScriptedLLM(["ok"]), store=postgres) as crew:
        Agent("a", "", "Go.")
    result = crew.run()
    page = result.report(tmp_path / "run.html").read_text(encoding="utf-8")
    assert PASSWORD not in repr([crew, crew.prepare_run(), result, crew.plot().source, page, capsys.readouterr()])


@pytest.mark.slow
def test_the_command_lists_and_deletes_by_address_and_shows_no_password(postgres):
    def command(*arguments):
        line = [sys.executable, "-m", "microcrew", "runs", "--store", postgres, *arguments]
        ran = subprocess.run(line, capture_output=True, text=True)
        assert PASSWORD not in ran.stdout + ran.stderr
        return ran.stdout + ran.stderr

    with Store(postgres) as store, closing(store.claim("monday")) as run:
        run.begin("crew", None, {})
        assert PASSWORD not in repr(store)
    assert "has no run 'tuesday'" in command("--delete", "tuesday")
    assert "unrecognized" in command("--stray", postgres)
    assert "monday" in command("--delete-older-than", "30d", "--json")
    assert "deleted: 1" in command("--delete-older-than", "0s")
