import random
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from microcrew import ModelError
from microcrew.serve import create_app, service
from microcrew.testing import call
from tests.serve.serving import Gate, booking, crew_of, eventually, recall, say, served


def test_agent_and_invoke_carry_on_one_conversation(serve, store):
    crew = crew_of(recall, store=store)
    http = serve(crew)
    assert say(http, "one", session=7) == "one"
    reply = http.post("/invoke", json={"input": {"message": "two", "session_id": "7"}}).json()
    assert (reply["response"], reply["status"]) == ("one|one|two", "done")
    assert crew.last_result is None and crew.agents[0].context == ""


def test_a_message_that_has_had_its_reply_holds_no_place(serve, store, monkeypatch):
    monkeypatch.setattr("microcrew.serve.service.MAX_RUNS", 1)
    http = serve(crew_of(recall, store=store))
    assert [say(http, "hi", session=f"s{n}") for n in range(10)] == ["hi"] * 10


def test_a_message_with_no_session_starts_a_conversation_of_its_own(serve):
    http = serve(crew_of(recall))
    first, second = (http.post("/agent", json={"query": text}).json() for text in "ab")
    assert second["response"] == "b"
    assert say(http, "c", first["session_id"]) == "a|a|c"


def test_conversations_at_the_same_time_never_mix(serve, store):
    crew, booked = booking(store=store)
    http = serve(crew)

    def talk(number):
        agrees = random.Random(number).random() < 0.5
        said = [say(http, text, f"s{number}") for text in ("book", f"c{number}", "yes" if agrees else "no")]
        assert said[:2] == ["Which city?", f'Allow book with {{"city": "c{number}"}}? (yes/no)']
        assert (said[2] == f"Booked c{number}") == agrees
        assert say(http, "thanks", f"s{number}") == f"book||c{number}||{said[2]}|{said[2]}|thanks"
        return [f"c{number}"] * agrees

    with ThreadPoolExecutor(12) as pool:
        agreed = [city for cities in pool.map(talk, range(12)) for city in cities]
    assert sorted(booked) == sorted(agreed) and 0 < len(agreed) < 12


def test_turns_and_a_waiting_question_outlive_a_restart(tmp_path):
    replies = []
    for text in ("hello", "book", "Oslo", "yes", "thanks"):
        with served(create_app(booking(store=tmp_path / "runs.db")[0])) as http:
            replies.append(say(http, text))
    assert replies[-2:] == ["Booked Oslo", "hello|hello|book||Oslo||Booked Oslo|Booked Oslo|thanks"]


def test_two_crews_that_share_a_store_keep_apart(serve, tmp_path):
    first, second = (serve(booking(name=name, store=tmp_path / "runs.db")[0]) for name in "ab")
    paused = first.post("/agent", json={"session_id": "s", "query": "book"}).json()
    assert say(second, "Oslo") == "Oslo"
    assert second.get(f"/runs/{paused['run_id']}").status_code == 404
    assert say(first, "Oslo").startswith("Allow book")


def test_a_message_waits_for_the_one_before_it_but_not_for_other_conversations(serve):
    gate = Gate()
    http = serve(gate.crew)
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(say, http, "first")]
        eventually(lambda: gate.entered)
        replies += [pool.submit(say, http, "second"), pool.submit(say, http, "other", "t")]
        eventually(lambda: "other" in gate.entered)
        assert "second" not in gate.prepared
        gate.open = True
        assert [reply.result() for reply in replies] == ["first", "second", "other"]


def test_a_yes_sent_before_the_approval_was_asked_for_does_not_approve(serve, monkeypatch):
    monkeypatch.setattr(service, "MAX_RUNS", 2)
    gate, (booker, booked) = Gate(), booking()

    async def reply(request):
        await gate.hold("")
        return call("book", city="Oslo") if request.prompt == "book" else "Yes to what?"

    crew = crew_of(reply, booker.agents[0].tools)
    http = serve(crew)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(say, http, "book")
        eventually(lambda: gate.entered)
        early = [pool.submit(http.post, "/agent", json={"session_id": "s", "query": "yes"}) for _ in range(2)]
        eventually(lambda: any(reply.done() for reply in early))  # one is refused, so the other is in line
        gate.open = True
        assert first.result().startswith("Allow book")
    assert sorted(reply.result().status_code for reply in early) == [200, 429]
    assert booked == []


def test_a_client_that_leaves_stops_its_run_and_the_same_message_again_continues_it(serve, store):
    gate = Gate(store=store)
    http = serve(gate.crew)
    with pytest.raises(httpx.ReadTimeout):
        http.post("/agent", json={"session_id": "s", "query": "go"}, timeout=httpx.Timeout(30, read=1))
    eventually(lambda: gate.cancelled)
    gate.open = True
    assert say(http, "go") == "go"
    assert gate.prepared == ["go"]


def test_a_failed_run_is_an_error_that_names_its_cause_and_its_turn_is_kept(serve, store):
    http = serve(crew_of([ModelError("no credit"), recall], store=store))
    reply = http.post("/agent", json={"session_id": "s", "query": "one"})
    assert reply.status_code == 500 and "no credit" in reply.json()["error"]["message"]
    assert say(http, "two") == "one|[This turn stopped before it was finished.]|two"


def test_with_no_store_old_runs_are_forgotten_but_a_rush_of_them_drops_no_question(serve, monkeypatch):
    monkeypatch.setattr(service, "MAX_KEPT", 3)
    http = serve(booking()[0])
    say(http, "book")
    runs = [http.post("/agent", json={"query": "hi"}).json()["run_id"] for _ in range(5)]
    assert [http.get(f"/runs/{run}").status_code for run in runs] == [404, 404, 200, 200, 200]
    assert say(http, "Oslo").startswith("Allow book")
