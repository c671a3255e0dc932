"""What only a store on a server has to survive: restarts, and a password in its address."""

import asyncio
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

from microcrew import Agent, Crew, RunError, Store, StoreError, step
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


def set_read_only(postgres, value):
    """As in a failover: connections are cut, and each new one stays as it was made."""
    with psycopg.connect(postgres, autocommit=True, options="-c default_transaction_read_only=off") as connection:
        connection.execute(f"ALTER DATABASE postgres SET default_transaction_read_only = {value}")
        if value:
            connection.execute(
                "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name LIKE 'microcrew %'"
            )


@pytest.fixture
def failing_over(postgres, monkeypatch):
    """A crew whose one step makes the server read-only, its store, and an event that is set by then."""
    monkeypatch.setattr("microcrew._stores.postgres.LAST_CHANCE", 0.1)
    has_begun = threading.Event()

    def fail_over():
        monkeypatch.setattr("microcrew._stores.postgres.PATIENCE", 0.1)
        set_read_only(postgres, True)
        has_begun.set()
        return "Done."

    with Store(postgres) as store, Store(postgres):
        with Crew(store=store, verbose=False) as crew:
            step(fail_over)
        yield crew, store, has_begun
    set_read_only(postgres, False)


def test_a_run_waits_out_a_failover_however_long(postgres, failing_over):
    crew, store, has_begun = failing_over
    with ThreadPoolExecutor() as threads:
        run = threads.submit(crew.run)
        has_begun.wait()
        with pytest.raises(StoreError):
            store.claim("other")
        time.sleep(0.7)
        set_read_only(postgres, False)
        assert run.result().output == "Done."
    assert [run.status for run in store.runs()] == ["done"]


@pytest.mark.parametrize("ending", [RunError, asyncio.CancelledError])
def test_closing_the_store_or_a_cancel_ends_the_wait(failing_over, ending):
    crew, store, has_begun = failing_over

    async def main():
        run = asyncio.ensure_future(crew.arun())
        await asyncio.to_thread(has_begun.wait)
        await asyncio.sleep(0.2)
        store.close() if ending is RunError else run.cancel()
        await run

    with pytest.raises(ending):
        asyncio.run(main())


def test_a_database_that_is_not_utf8_works_or_is_refused_at_once(postgres_server):
    with psycopg.connect(postgres_server.address("postgres"), autocommit=True) as connection:
        for encoding in ("sql_ascii", "latin1"):
            connection.execute(f"CREATE DATABASE {encoding} ENCODING '{encoding}' LOCALE 'C' TEMPLATE template0")
    with pytest.raises(StoreError, match="encoding LATIN1"):
        Store(postgres_server.address("latin1"))
    address = postgres_server.address("sql_ascii")
    with Crew("crew", llm=ScriptedLLM(["It’s 東京."]), store=address, verbose=False) as crew:
        Agent("a", "", "Go.")
    assert crew.run("Où?", run_id="é", session="s").output == crew.run(run_id="é").output == "It’s 東京."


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
