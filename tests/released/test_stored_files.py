"""The other files that a release wrote still open: those of toolkits, of tests, of the meta agent and of the model."""

import subprocess
import sys

import pytest

from microcrew import Crew
from microcrew.meta import Toolbox
from microcrew.testing import RecordedLLM, ScriptedLLM, call
from microcrew.toolkits import Documents, Memory, Tasks
from tests.released import later_programs, runs
from tests.released.runs import CONVERTED_MODEL

pytestmark = pytest.mark.usefixtures("left_behind")


def test_tasks_keep_their_numbers_dates_and_state():
    tasks = Tasks("kept.db")
    first, second = tasks.list_tasks().splitlines()

    assert first.startswith("#1 Send the invoice") and "2099-03-01 09:30" in first
    assert second == "#2 Buy thé"
    assert "#4 Rest" in tasks.add_task("Rest")  # the third was completed


@pytest.mark.model
def test_memories_are_recalled_by_the_vectors_that_were_stored():
    memory = Memory("kept.db", max_results=1)
    memory.remember("The user owns a dog.")

    assert memory.recall("Which foods are dangerous for me?") == "- The user is allergic to peanuts."
    assert memory.recall("Which vehicle is mine?") == "- The user drives a blue hatchback."


@pytest.mark.model
@pytest.mark.parametrize("release", ["520de15"])
def test_an_index_of_documents_opens_and_nothing_is_embedded_again(release, left_behind, capfd):
    runs.restore(left_behind / "index.sql.gz", "index.db")
    (found,) = Documents(runs.handbook(), "index.db").search("How do I clean a teapot?", k=1)

    assert found.path == "kettle.md" and "Descale the kettle monthly." in found.text
    assert "Indexing" not in capfd.readouterr().err


@pytest.mark.parametrize("release", ["520de15"])
def test_a_recording_is_replayed(release):
    crew = later_programs.sorter(RecordedLLM("recording.json"))
    assert [crew.run({"word": word}).output for word in ("elm", "owl")] == ["bird", "bird"]


def test_a_written_tool_runs():
    (square,) = Toolbox("written/meta").tools
    assert (square.name, square.description, square.run(n=12)) == ("square", "Square a number.", 144)


def test_a_saved_plan_runs_with_its_tools_and_their_approvals():
    crew = Crew.from_yaml("plan.yaml")
    crew.llm = ScriptedLLM(["Four.", "4", call("square", n=4), call("send", text="16")])
    crew.verbose, crew.on_question = False, lambda question: None
    result = crew.run()

    assert result["Worker"].tool_calls[0].result == "16"
    assert [question.approval for question in result.questions] == [True]


def test_a_converted_model_is_found_and_not_fetched_again(tmp_path, monkeypatch):
    """An empty file stands for the model's gigabytes, so the error shows which file was taken."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))
    code = "from microcrew import Agent; Agent('A', '', 'Go.', llm='local:HuggingFaceTB/SmolLM2-1.7B-Instruct').run()"
    ran = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)

    assert f"can't load {tmp_path / CONVERTED_MODEL}" in ran.stderr
