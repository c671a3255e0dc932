"""Two services on one store, of each kind."""

import asyncio
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from microcrew import Store
from microcrew.serve import create_app
from microcrew.testing import call
from tests.serve.serving import Gate, Refunds, crew_of, events_of, eventually, recall, say, served

pytestmark = pytest.mark.usefixtures("brisk")


def waiting_in_line(place):
    with Store(place) as store:
        return store._read("SELECT count(*) FROM claims WHERE name LIKE ?", "turn %")[0][0]


def leave_dead(place, run_id, session=None, takeovers=0):
    """What a replica leaves in the store if it is killed as a run begins."""
    with Store(place) as store, closing(store.claim(run_id)) as run:
        store.keep_note(f"takeovers {run_id}", run_id, takeovers)
        run.begin("helper", session, {"inputs": {"message": "orphan"}, "session": session})


def test_a_sessions_messages_are_taken_in_order_of_arrival_on_either(serve, place):
    gate = Gate(store=place)
    one, two = serve(gate.crew), serve(gate.crew)
    messages = list("abcde")
    with ThreadPoolExecutor(5) as pool:
        replies = []
        for message, http in zip(messages, (one, two, one, one, two), strict=True):
            replies.append(pool.submit(say, http, message))
            eventually(lambda: waiting_in_line(place) == len(replies))
        gate.open = True
        assert [reply.result() for reply in replies] == gate.prepared == messages


def test_a_message_sent_to_the_other_while_one_is_at_work_on_it_is_done_once(serve, place):
    path, body = "/agent", {"session_id": "s", "query": "refund"}
    shop = Refunds(store=place)
    shop.open = False
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(serve(shop.crew).post, path, json=body) for _ in range(2)]
        eventually(lambda: waiting_in_line(place) == 2)
        shop.open = True
        assert ["Refunded." in reply.result().text for reply in replies] == [True, True]
    assert shop.refunded == [1]


@pytest.mark.parametrize("ending", ["done", "cancelled"])
def test_a_run_is_followed_to_its_end_and_cancelled_from_the_other(serve, place, ending):
    gate = Gate(store=place)
    one, two = serve(gate.crew), serve(gate.crew)
    one.post("/runs", json={"inputs": "go", "run_id": "run"})
    with two.stream("GET", "/runs/run/events") as stream:
        lines = stream.iter_lines()
        assert "event: step_finished" in lines
        assert two.post("/runs", json={"run_id": "run"}).status_code == 409
        if ending == "cancelled":
            assert two.post("/runs/run/cancel").json()["status"] == "cancelled"
            assert gate.cancelled == ["go"]
        gate.open = True
        assert f'"status": "{ending}"' in list(filter(None, lines))[-1]


def test_a_message_whose_reply_never_went_out_is_not_taken_for_a_new_one(serve, place):
    shop = Refunds(approve=True, store=place)
    app = create_app(shop.crew)

    async def dying(scope, receive, send):
        async def die(message):
            raise asyncio.CancelledError

        await app(scope, receive, die if scope["type"] == "http" else send)

    http = serve(shop.crew)
    with served(dying) as other:
        for query, right in (("refund", "Allow refund with {}? (yes/no)"), ("yes", "Refunded.")):
            assert other.post("/agent", json={"session_id": "s", "query": query}).status_code == 500
            assert say(http, query) == right
    assert shop.refunded == [1]


def test_a_dead_replicas_run_is_taken_over_once_while_it_is_followed(serve, place):
    crew = crew_of(recall, store=place)
    one, two = serve(crew), serve(crew)
    one.get("/health")
    leave_dead(place, "run", session="s")
    assert events_of(two, "run")[-1]["output"] == "orphan"
    assert len(crew.llm.requests) == 1
    assert say(one, "next") == "orphan|orphan|next"


def test_a_full_replica_still_takes_over(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("microcrew.serve.service.MAX_RUNS", 1)
    shop = Refunds(store=tmp_path / "runs.db")
    shop.open = False
    http = serve(shop.crew)
    assert [http.post("/runs", json={"inputs": "refund"}).status_code for _ in range(2)] == [202, 429]
    leave_dead(shop.crew.store, "run")
    assert events_of(http, "run")[-1]["output"] == "orphan"
    shop.open = True


def test_a_run_is_not_taken_over_if_it_keeps_dying_or_is_outdated_or_was_never_served(serve, tmp_path):
    place = tmp_path / "runs.db"
    crew = crew_of(recall, store=place)
    leave_dead(place, "deadly", takeovers=3)
    leave_dead(place, "outdated", session="s")
    crew.run("later", session="s")
    with Store(place) as store, closing(store.claim("a-scripts")) as run:
        run.begin("helper", None, {"inputs": {}})
    http = serve(crew)
    endings = [events_of(http, run_id)[-1]["status"] for run_id in ("deadly", "outdated", "a-scripts")]
    assert (endings, len(crew.llm.requests)) == (["cancelled", "cancelled", "interrupted"], 1)


def test_a_store_that_is_held_up_holds_up_nothing_else(serve, tmp_path):
    http = serve(crew_of(recall, store=tmp_path / "runs.db"))
    with closing(sqlite3.connect(tmp_path / "runs.db", isolation_level=None)) as other, ThreadPoolExecutor(20) as pool:
        other.execute("BEGIN IMMEDIATE")
        replies = [pool.submit(say, http, "hi", session=f"s{n}") for n in range(20)]
        time.sleep(0.3)
        assert http.get("/health").status_code == 200
        assert not any(reply.done() for reply in replies)
        other.rollback()
        assert {reply.result() for reply in replies} == {"hi"}


def test_the_service_recovers_by_itself_when_the_database_restarts(serve, postgres, postgres_server):
    shop = Refunds(approve=True, store=postgres)
    http = serve(shop.crew)
    say(http, "refund")
    postgres_server.crash()
    with ThreadPoolExecutor() as pool:
        try:
            reply = pool.submit(say, http, "yes")
            assert http.get("/health").status_code == 200
        finally:
            postgres_server.start()
        assert (reply.result(), shop.refunded) == ("Refunded.", [1])


@pytest.mark.slow
def test_many_users_lose_nothing_when_a_replica_is_killed(postgres):
    script = Path(__file__).parents[2] / "benchmarks" / "replicas.py"
    ran = subprocess.run([sys.executable, script, "--users", "20", "--store", postgres], capture_output=True, text=True)
    assert ran.returncode == 0, ran.stdout + ran.stderr


def test_two_clients_who_wait_for_the_same_chat_have_two_runs_on_any_replica(serve, place):
    shop = Refunds(store=place)
    shop.open = False
    body = {"messages": [{"role": "user", "content": "refund"}]}
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(serve(shop.crew).post, "/v1/chat/completions", json=body) for _ in range(2)]
        eventually(lambda: len(shop.held) == 2)
        shop.open = True
        assert len({reply.result().json()["id"] for reply in replies}) == 2


@pytest.mark.parametrize("deps", [None, lambda request: {"unused": 1}])
def test_a_run_that_a_stop_cuts_short_goes_on_at_any_later_start(tmp_path, monkeypatch, deps):
    monkeypatch.setattr("microcrew.serve.service.GRACE", 0.2)
    monkeypatch.setattr("microcrew.serve.registry.TAKEOVER_WITHIN", 0)
    shop = Refunds(store=tmp_path / "runs.db")
    shop.open = False
    with served(create_app(shop.crew, deps=deps)) as http:
        http.post("/runs", json={"inputs": "refund", "run_id": "run"})
        eventually(lambda: shop.held)
    shop.open = True
    with served(create_app(shop.crew, deps=deps)) as http:
        assert (events_of(http, "run")[-1]["output"], shop.refunded) == ("Refunded.", [1])


def test_no_queued_tool_starts_while_the_store_is_away(serve, tmp_path):
    started, go_on = [], threading.Event()

    def pay(number: int) -> str:
        started.append(number)
        go_on.wait()
        return "paid"

    calls = [call("pay", number=number) for number in range(6)]
    http = serve(crew_of([calls, "Finished."], pay, store=tmp_path / "runs.db", max_concurrency=1))
    http.post("/runs", json={"inputs": "pay", "run_id": "run"})
    eventually(lambda: len(started) == 2)
    with closing(sqlite3.connect(tmp_path / "runs.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        go_on.set()
        time.sleep(0.3)
        assert len(started) == 2
    assert events_of(http, "run")[-1]["output"] == "Finished."
