"""The runs that a release stored open whole, and go on as that release would have gone on."""

import gzip
import subprocess
import sys
from collections import Counter

import psycopg
import pytest
from fastapi.testclient import TestClient

from microcrew import Store
from microcrew.cli import main
from microcrew.evals import evaluate
from microcrew.serve import create_app
from tests.released import later_programs, programs, runs

pytestmark = pytest.mark.usefixtures("left_behind")

NOTED = {release: runs.kept(release, "runs.json.gz") for release in runs.RELEASES}
each_run = pytest.mark.parametrize(
    ("release", "name"), [(release, name) for release in NOTED for name in NOTED[release]["runs"]]
)


def skip_where_steps_have_other_keys(release, name):
    written_by = tuple(NOTED[release]["python"])
    if release == "9ce542e" and programs.PROGRAMS[name].has_steps and sys.version_info[:2] != written_by:
        pytest.skip("that release keyed steps by their bytecode, and Python {}.{} wrote these".format(*written_by))


@each_run
def test_a_stored_run_opens_whole(release, name):
    assert runs.contents(name) == NOTED[release]["runs"][name]["stored"]


@each_run
def test_a_stored_run_goes_on_to_the_same_output_and_does_nothing_again(release, name, model_server):
    skip_where_steps_have_other_keys(release, name)
    then, now = NOTED[release]["runs"][name]["going on"], runs.go_on_in_store(name)

    assert not Counter(now["done"]) - Counter(then["done"])  # less is fine: 520de15 ran a step with a date twice
    assert model_server.requests == []
    assert not Counter(now["not replayed"]) - Counter(then["not replayed"])
    assert (now["status"], now["output"], now["nodes"]) == (then["status"], then["output"], then["nodes"])

    once_more = runs.go_on_in_store(name)  # from a store that now holds the keys of two releases
    assert (once_more["done"], once_more["output"], model_server.requests) == ([], then["output"], [])


@pytest.mark.parametrize("release", ["520de15"])
def test_the_runs_in_postgresql_open_whole_and_go_on(release, postgres, model_server):
    with psycopg.connect(postgres) as connection:
        connection.execute(gzip.decompress((runs.HERE / release / "postgres.sql.gz").read_bytes()))

    for name, noted in runs.kept(release, "postgres.json.gz").items():
        assert runs.contents(name, postgres) == noted["stored"]
        then, now = noted["going on"], runs.go_on_in_store(name, postgres)
        assert (name, now["status"], now["output"]) == (name, then["status"], then["output"])
        assert not Counter(now["done"]) - Counter(then["done"])
    assert model_server.requests == []


@pytest.mark.parametrize("release", ["520de15"])
def test_a_stored_table_is_written_again_with_no_call(release, left_behind):
    programs.done.clear()

    assert main(later_programs.each_lead("again.csv")) == 0
    assert programs.done == []
    assert (left_behind / "again.csv").read_text("utf-8") == (left_behind / "leads_out.csv").read_text("utf-8")


@pytest.mark.parametrize("release", ["520de15"])
def test_a_stored_evaluation_is_replayed(release):
    programs.done.clear()
    same = evaluate(later_programs.sorter(), later_programs.CASES, store="runs.db", verbose=False)
    assert (same.score, programs.done) == (0.5, [])


@pytest.mark.parametrize("release", ["520de15"])
def test_an_evaluation_is_compared_with_the_stored_scores(release):
    edited = later_programs.sorter(programs.model(Sorter=["tree"]))
    edited.agents[0].backstory = "You know trees."
    assert "1 fixed · 1 broken" in str(evaluate(edited, later_programs.CASES, store="runs.db", verbose=False))


@pytest.mark.parametrize("name", ["approval", "question", "questions_in_map"])
def test_a_paused_run_that_gets_no_answer_still_waits_for_the_same_questions(release, name):
    programs.done.clear()
    result = programs.build(name, "runs.db").run(run_id=name)

    now = {question.id: question for question in result.questions}
    assert (result.status, programs.done) == ("paused", [])
    for question_id, text, node, approval in NOTED[release]["runs"][name]["stored"]["questions"]:
        question = now.pop(question_id)
        assert (question.node, question.approval) == (node, approval) and question.text.endswith(text)
    assert now == {}


def test_questions_in_a_map_can_be_answered_one_at_a_time(release):
    with Store("runs.db") as store:
        answers = runs.answers_to(store.events("questions_in_map")[-1].questions)
    programs.done.clear()
    for question, answer in answers.items():
        crew = programs.build("questions_in_map", "runs.db")
        result = crew.run(run_id="questions_in_map", answers={question: answer})

    then = NOTED[release]["runs"]["questions_in_map"]["going on"]
    assert (repr(result.output), sorted(programs.done)) == (then["output"], then["done"])


def test_a_stored_call_is_still_made_again_when_that_is_asked_for():
    again = runs.go_on("equal_items", "runs.db", run_id="equal_items", rerun=["Editor"])
    assert again["done"] == [f"Describer map/{index}/Editor" for index in range(4)]


def test_a_stored_conversation_goes_on_with_its_turns(release):
    with Store("runs.db") as store:
        assert [run.run_id for run in store.runs("ada")] == ["second turn", "chat"]
    assert runs.next_turn() == NOTED[release]["next turn"]


def test_served_conversations_that_wait_for_an_approval_go_on_when_it_comes(release):
    programs.done.clear()
    with TestClient(create_app(programs.build("approval", "runs.db"))) as http:
        by_session = http.post("/agent", json={"session_id": "bob", "query": "yes"}).json()
        messages = [*NOTED[release]["chat"], {"role": "user", "content": "yes"}]
        by_history = http.post("/v1/chat/completions", json={"messages": messages}).json()

    output = NOTED[release]["runs"]["approval"]["going on"]["output"]
    assert repr(by_session["response"]) == repr(by_history["choices"][0]["message"]["content"]) == output
    assert programs.done == ["send Hello", "Sender"] * 2


def test_a_stored_run_can_be_deleted():
    with Store("runs.db") as store:
        before = {run.run_id for run in store.runs()}
        store.delete("chat")
        assert before - {run.run_id for run in store.runs()} == {"chat"}
    assert ["user", "My name is Ada."] not in runs.next_turn()


@pytest.mark.parametrize("name", ["tools", "loop_in_map", "half_a_map", "paused_meta"])
def test_the_command_writes_a_stored_runs_report(release, name, left_behind):
    assert main(["report", name]) == 0

    page = (left_behind / "run.html").read_text(encoding="utf-8")
    replies = [reply for reply in NOTED[release]["runs"][name]["stored"]["replies"] if reply.endswith("characters")]
    assert replies and [reply for reply in replies if reply not in page] == []


def test_the_command_lists_the_stored_runs(release):
    listing = subprocess.run([sys.executable, "-m", "microcrew", "runs"], capture_output=True, text=True, check=True)
    assert [name for name in NOTED[release]["runs"] if name not in listing.stdout] == []
