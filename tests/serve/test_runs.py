import json
import sqlite3
from contextlib import closing

from fastapi import FastAPI
from fastapi.testclient import TestClient

from microcrew import Agent, Crew, step
from microcrew.serve import create_app, registry, service
from microcrew.testing import ScriptedLLM
from tests.serve.serving import Gate, booking, crew_of, eventually, recall, say, served


def events(http, run):
    reply = http.get(f"/runs/{run['run_id']}/events")
    assert reply.headers["content-type"].startswith("text/event-stream")
    return [json.loads(line[6:]) for line in reply.text.split("\n") if line.startswith("data: ")]


def test_a_run_is_started_followed_and_read_back(serve, store):
    heard = []
    with Crew(llm=ScriptedLLM(['["a", "b"]']), store=store, on_event=heard.append) as crew:
        Agent("Lister", "", "List {topic}.", output=list[str])
    http = serve(crew)
    started = http.post("/runs", json={"inputs": {"topic": "letters"}})
    assert started.status_code == 202
    seen = events(http, started.json())
    assert (seen[0]["inputs"], seen[-1]["kind"]) == ({"topic": "letters"}, "run_finished")
    assert [e["kind"] for e in events(http, started.json())] == [e.kind for e in heard if e.kind != "text_delta"]
    run = http.get(f"/runs/{started.json()['run_id']}").json()
    assert (run["status"], run["output"], run["usage"]["requests"]) == ("done", ["a", "b"], 1)


def test_events_come_while_the_run_goes_on_and_leaving_them_does_not_stop_it(serve, monkeypatch):
    monkeypatch.setattr(registry, "QUIET", 0.02)
    gate = Gate()
    http = serve(gate.crew)
    run = http.post("/runs", json={"inputs": "go"}).json()
    with http.stream("GET", f"/runs/{run['run_id']}/events") as stream:
        lines = stream.iter_lines()
        assert "event: step_finished" in lines and ": working" in lines
    assert http.get(f"/runs/{run['run_id']}").json()["status"] == "running"
    gate.open = True
    assert events(http, run)[-1]["output"] == "go"


def test_a_runs_state_is_read_without_its_events(serve, tmp_path):
    http = serve(crew_of(recall, store=tmp_path / "runs.db"))
    run = http.post("/runs?wait=1", json={"inputs": "hi"}).json()
    with closing(sqlite3.connect(tmp_path / "runs.db")) as db:
        db.execute("DROP TABLE events")
    assert http.get(f"/runs/{run['run_id']}").json() == run


def test_questions_are_answered_by_id(serve, store):
    crew, booked = booking(store=store)
    http = serve(crew)
    run = http.post("/runs?wait=1", json={"inputs": "book"}).json()
    path = f"/runs/{run['run_id']}/answers?wait=1"
    wrong = http.post(path, json={"answers": {"nope": "Oslo"}})
    assert wrong.status_code == 422 and run["questions"][0]["id"] in wrong.text
    run = http.post(path, json={"answers": {run["questions"][0]["id"]: "Oslo"}}).json()
    assert run["questions"][0]["approval"] and not booked
    yes = {"answers": {run["questions"][0]["id"]: True}}
    assert http.post(path, json=yes).json()["output"] == "Booked Oslo"
    assert http.post(path, json=yes).status_code == 409
    assert booked == ["Oslo"]


def test_a_cancelled_run_stops_and_can_be_continued_by_its_id(serve, store):
    gate = Gate(store=store)
    http = serve(gate.crew)
    http.post("/runs", json={"inputs": "go", "run_id": "mine"})
    eventually(lambda: gate.entered)
    assert http.post("/runs", json={"run_id": "mine"}).status_code == 409
    assert http.post("/runs/mine/cancel").json()["status"] == "cancelled"
    assert gate.cancelled == ["go"]
    gate.open = True
    assert http.post("/runs?wait=1", json={"run_id": "mine"}).json()["output"] == "go"
    assert gate.prepared == ["go"]


def test_cancelling_a_paused_run_withdraws_its_question(serve, store):
    http = serve(booking(store=store)[0])
    run = http.post("/agent", json={"session_id": "s", "query": "book"}).json()["run_id"]
    http.post(f"/runs/{run}/cancel")
    assert http.get(f"/runs/{run}").json()["status"] == "cancelled"
    assert say(http, "hello").endswith("stopped before it was finished.]|hello")


def test_runs_past_the_limit_are_refused_until_one_ends(serve, monkeypatch):
    monkeypatch.setattr(service, "MAX_RUNS", 2)
    monkeypatch.setattr(service, "GRACE", 0.1)
    http = serve(Gate().crew)
    replies = [http.post("/runs", json={"inputs": "go"}) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [202, 202, 429] and replies[2].headers["retry-after"]
    http.post(f"/runs/{replies[0].json()['run_id']}/cancel")
    assert http.post("/runs", json={"inputs": "go"}).status_code == 202


def test_a_run_that_cannot_start_says_why_and_holds_no_place(serve, store, monkeypatch):
    monkeypatch.setattr(service, "MAX_RUNS", 1)
    http = serve(crew_of(recall, store=store))
    reply = http.post("/runs", json={"inputs": {"topic": "x"}, "session_id": "s"})
    assert reply.status_code == 422 and "{message}" in reply.json()["error"]["message"]
    assert say(http, "hi") == "hi"
    assert {http.get(path).status_code for path in ("/runs/none", "/runs/none/events")} == {404}


def test_with_no_store_any_object_passes_between_steps_and_any_output_is_sent(serve):
    with Crew() as crew:
        step(lambda: object(), name="make") >> step(lambda made: [float("nan"), "\ud83d", {1}], name="use")
    assert serve(crew).post("/runs?wait=1", json={}).json()["output"] == [None, "\ufffd", [1]]


def test_the_app_works_mounted_in_another(store):
    outer = FastAPI()
    outer.mount("/crew", create_app(crew_of(recall, store=store), token="secret"))
    with served(outer) as http:
        assert http.get("/crew/health").json() == {"status": "ok"}
        assert "/crew/openapi.json" in http.get("/crew/docs").text
        assert {"/agent", "/runs", "/v1/models"} <= set(http.get("/crew/openapi.json").json()["paths"])
        assert http.post("/crew/agent", json={"query": "hi"}).status_code == 401
        http.headers["Authorization"] = "Bearer secret"
        assert http.post("/crew/agent", json={"query": "hi"}).json()["response"] == "hi"


def test_the_app_works_under_a_test_client():
    http = TestClient(create_app(booking()[0]))
    assert [say(http, text) for text in ("book", "Oslo", "yes")][-1] == "Booked Oslo"
