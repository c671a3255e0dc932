"""What every store does, whichever database is behind it."""

import json
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from microcrew import Agent, Crew, Loop, Map, Store, StoreError
from microcrew._attachments import Attachment
from microcrew._core.history import Turn
from microcrew.events import Notice, RunFinished, TextDelta
from microcrew.testing import ScriptedLLM
from tests import documents

HOLDER = """
import sys, time
from microcrew import Store
store = Store(sys.argv[1])
run = store.claim("held")
run.begin("crew", None, {})
run.write({"first": "1"}, [])
print(flush=True)
time.sleep(60)
"""


@pytest.fixture
def store(place):
    with Store(place) as store:
        yield store


def notice(text):
    return Notice("run", None, 1.0, (), text)


def finished(output="out"):
    return RunFinished("run", None, 2.0, (), "done", output)


def put(store, run_id, outcomes=None, session=None):
    with closing(store.claim(run_id)) as run:
        run.begin("crew", session, {"inputs": {}})
        run.write(outcomes or {}, [])
        run.end(finished())


def outcomes_of(store, run_id):
    with closing(store.claim(run_id)) as run:
        return run.outcomes


def prose(length, seed=0):
    chance = random.Random(seed)
    words = [f"{chance.getrandbits(24):x}" for _ in range(length // 6)]
    return " ".join(words)[:length]


def size(store):
    """The characters in all its rows."""
    tables = ("runs", "calls", "events", "turns", "pieces", "uses", "claims", "notes")
    return sum(len(str(value)) for table in tables for row in store._read(f"SELECT * FROM {table}") for value in row)


def test_what_a_driver_writes_is_there_for_the_next(store, place):
    with closing(store.claim("run")) as run:
        assert (run.crew, run.session, run.opening, run.outcomes) == (None, None, None, {})
        run.begin("crew", "talk", {"inputs": {"a": 1}})
        run.write({"kept": '"old"', "erased": "2"}, [notice("one"), TextDelta("run", None, 1.0, (), "unkept")])
        run.write({"kept": '"new"', "erased": None}, [notice("two")])
        run.end(finished())
        run.write({"late": "3"}, [])
    with Store(place) as other, closing(other.claim("run")) as run:
        assert (run.crew, run.session, run.opening) == ("crew", "talk", {"inputs": {"a": 1}})
        assert run.outcomes == {"kept": '"new"', "late": "3"}
        assert other.events("run") == [notice("one"), notice("two"), finished()]
        assert other.events("run", start=1) == [notice("two"), finished()]
        assert other.events("run", start=3) == []


def test_a_runs_state_follows_its_attempts(store):
    assert store.state("run") is None
    put(store, "run")
    state = store.state("run")
    assert (state.info.status, state.attempt, state.opening, state.end) == ("done", 1, {"inputs": {}}, finished())
    with closing(store.claim("run")) as run:
        run.begin("crew", None, {})
        state = store.state("run")
        assert (state.info.status, state.attempt, state.end, store.events("run")) == ("running", 2, None, [])
    assert store.state("run").info.status == "interrupted"


def test_a_claim_that_never_began_leaves_nothing(store):
    store.claim("run").close()
    assert size(store) == 0
    for method in (store.events, store.delete):
        with pytest.raises(StoreError, match="no run 'run'"):
            method("run")


def test_of_many_threads_one_gets_the_run(store, place):
    def claim(store):
        try:
            return store.claim("run")
        except StoreError as error:
            assert "already running" in str(error)

    with Store(place) as other, ThreadPoolExecutor(8) as pool:
        (winner,) = filter(None, pool.map(claim, [store, other] * 8))
        winner.close()
        winner.close()
        other.claim("run").close()


def test_a_killed_process_gives_up_its_run_and_loses_nothing(store, place):
    with subprocess.Popen([sys.executable, "-c", HOLDER, place], stdout=subprocess.PIPE) as holder:
        try:
            holder.stdout.readline()
            assert store.runs()[0].status == "running"
            with pytest.raises(StoreError, match="already running"):
                store.claim("held")
            assert store.delete_older_than(timedelta(0)) == []
        finally:
            holder.kill()
    while store.runs()[0].status == "running":  # a server takes a moment to see that its client has gone
        time.sleep(0.01)
    assert store.runs()[0].status == "interrupted"
    assert outcomes_of(store, "held") == {"first": "1"}


def test_a_driver_that_was_replaced_can_write_no_more(store):
    first = store.claim("run")
    first.begin("crew", None, {})
    first.close()
    put(store, "run")
    with pytest.raises(StoreError, match="taken over"):
        first.write({"late": "1"}, [])
    assert outcomes_of(store, "run") == {}


def test_claims_on_a_name_are_served_in_order(store, place):
    with Store(place) as other:
        tickets = [each.claims.line_up("talk") for each in (store, other, store)]
        assert [is_first for _, is_first in tickets] == [True, False, False]
        for ticket, _ in tickets:
            assert other.claims.head_of("talk") == ticket
            store.claims.give_up(ticket)


def test_a_driver_hears_that_it_should_stop(store, place):
    with closing(store.claim("run")) as run, Store(place) as other:
        run.begin("crew", None, {})
        assert store.claims.asked_to_stop() == []
        other.claims.ask_to_stop("run")
        assert store.claims.asked_to_stop() == ["run"]
    with closing(store.claim("run")):
        assert store.claims.asked_to_stop() == []


def test_a_session_keeps_its_turns_in_order(store):
    for n in range(25):
        store.add_turn("crew", "talk", Turn(f"run {n}", f"said {n}", "answer"))
    store.add_turn("crew", "talk", Turn("run 5", "said 5", "again \x00 \x020 100% ?"))
    store.add_turn("other crew", "talk", Turn("run", "elsewhere", "answer"))
    turns = store.turns("crew", "talk")
    assert [turn.said for turn in turns] == [f"said {n}" for n in range(25)]
    assert turns[5].answer == "again \x00 \x020 100% ?"


def test_deleting_takes_a_runs_own_text_and_leaves_what_others_share(store):
    shared = json.dumps(prose(9000))
    put(store, "old", {"shared": shared, "own": json.dumps(prose(9000, seed=1))}, session="talk")
    store.add_turn("crew", "talk", Turn("old", "said", "answer"))
    store.keep_note("key", "old", {"a": 1})
    assert store.note("key") == {"a": 1}
    time.sleep(0.01)
    between = time.time()
    put(store, "new", {"shared": shared})
    assert store.delete_older_than(timedelta(days=30)) == []
    assert store.delete_older_than(timedelta(seconds=time.time() - between + 0.005)) == ["old"]
    assert (outcomes_of(store, "new"), store.note("key")) == ({"shared": shared}, None)
    store.delete("new")
    assert size(store) == 0


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.lists(
        st.tuples(st.text(max_size=4) | st.sampled_from(["data:", '"', "\\", "\x01"]), st.integers(0, 2000)), max_size=3
    ),
    st.booleans(),
)
def test_any_text_comes_back_as_it_was(store, parts, ascii_only):
    text = json.dumps([part * times + prose(times) for part, times in parts], ensure_ascii=ascii_only)
    put(store, "run", {"key": text})
    assert outcomes_of(store, "run") == {"key": text}


def test_a_listed_run_has_the_usage_of_all_its_attempts(store):
    with Crew(llm=ScriptedLLM(lambda request: "ok"), store=store, verbose=False) as crew:
        Agent("a", "", "Go.") >> Agent("b", "", "Go.")
    spent = crew.run(run_id="run").usage + crew.run(run_id="run", rerun=["b"]).usage
    assert store.runs()[0].usage == spent
    assert spent.requests == 3


def test_a_loop_grows_with_what_was_said(store):
    def grown_by(rounds):
        before = size(store)
        llm = ScriptedLLM([prose(1000, seed=f"{rounds} {n}") for n in range(2 * rounds)])
        with Crew(llm=llm, store=store, verbose=False) as crew, Loop(max_rounds=rounds):
            Agent("a", "", "Go.") >> Agent("b", "", "Go.")
        crew.run()
        return size(store) - before

    assert grown_by(60) < 5 * grown_by(15)


@pytest.mark.parametrize("long", [prose(50_000), prose(50_000).replace(" ", '"'), "ab" * 25_000], ids=len)
def test_a_long_input_in_many_prompts_is_stored_once(store, long):
    with Crew(llm=ScriptedLLM(lambda request: "ok"), store=store, verbose=False) as crew, Map(over="items"):
        Agent("a", "For {item}, remember {manual} and {item}.", "Go.")
    crew.run({"items": list(range(40)), "manual": long}, run_id="run")
    assert size(store) < 3 * len(long) + 40 * 7000
    prompts = [event.messages[0].content for event in store.events("run") if event.kind == "model_started"]
    assert [long in prompt for prompt in prompts] == [True] * 40


def test_an_attachment_is_stored_once(store):
    picture = Attachment(documents.picture(300_000))
    for run_id in "abc":
        put(store, run_id, {key: json.dumps([key, picture.as_json()]) for key in "xyz"})
    assert size(store) < 1.02 * len(picture.data_url)
    assert Attachment.from_json(json.loads(outcomes_of(store, "b")["y"])[1]) == picture


def test_a_forked_process_uses_the_store_as_another_driver(store):
    with closing(store.claim("parent's")):
        if not (child := os.fork()):
            try:
                put(store, "child's")
                with pytest.raises(StoreError, match="already running"):
                    store.claim("parent's")
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
    assert [run.run_id for run in store.runs()] == ["child's"]


def test_a_closed_store_says_so(place):
    with Store(place) as store:
        pass
    with pytest.raises(StoreError, match="closed"):
        store.runs()


@pytest.mark.slow
def test_a_run_of_a_hundred_thousand_calls_is_kept(store):
    with closing(store.claim("run")) as run:
        run.begin("crew", None, {"inputs": {"items": list(range(100_000))}})
        for start in range(0, 100_000, 500):
            batch = range(start, start + 500)
            run.write({f"key {n}": str(n) for n in batch}, [notice(str(n)) for n in batch])
    assert outcomes_of(store, "run") == {f"key {n}": str(n) for n in range(100_000)}
    assert [event.text for event in store.events("run")] == [str(n) for n in range(100_000)]
