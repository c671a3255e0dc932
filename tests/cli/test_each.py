"""From a table to a table."""

import asyncio
import csv
import errno
import io
import json
import os
import re
import signal
import threading
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from microcrew._tables.reading import read_file
from tests.cli.spawning import spawn
from tests.model_server import error

CREW = """
agents:
  - {name: Scorer, task_description: "Score {name} of {city}", output: "each_app:Score"}
"""
APP = """
import threading
from pydantic import BaseModel
from microcrew import Agent, Crew, Human, step
class Score(BaseModel):
    points: int
    tags: list[str]
with Crew() as echo:
    step(lambda *, value: value, name="echo")
with Crew() as asking:
    Human("Editor", "Is {name} fine?")
with Crew() as locking:
    step(lambda *, name: threading.Lock(), name="make") >> step(lambda lock: lock.locked(), name="use")
spaced = Agent("A", "", "Greet {First name}.")
dotted = Agent("A", "", "Greet {item.First name} for {sender}.")
"""
LEADS = "name,city\nAnt,Oslo\nBee,Lima\nCaterpillar,Pune\n"
SCORED = 'name,city,points,tags,error\nAnt,Oslo,3,"[""é""]",\nBee,Lima,3,"[""é""]",\nCaterpillar,Pune,11,"[""é""]",\n'
EACH = ("run", "crew.yaml", "--each", "leads.csv")
TO_FILE = (*EACH, "--out", "scored.csv")


def score(request):
    name = request.prompt.split()[1]
    return error(400, "no such lead") if name == "Bad" else json.dumps({"points": len(name), "tags": ["é"]})


@pytest.fixture
def server(default_model, folder, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(folder))
    for name, text in {"crew.yaml": CREW, "each_app.py": APP, "leads.csv": LEADS}.items():
        Path(name).write_text(text)
    default_model.reply = score
    return default_model


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text, newline="")))


def scored():
    return Path("scored.csv").read_text(encoding="utf-8-sig")


def write_lines(name, rows):
    Path(name).write_text("\n".join(map(json.dumps, rows)))


def test_rows_come_back_in_order_with_a_column_for_each_field(cli, server):
    async def first_is_last(request):
        while "Ant" in request.prompt and len(server.requests) < 3:
            await asyncio.sleep(0.01)
        return score(request)

    server.reply = first_is_last
    done = cli(*TO_FILE)
    assert (done.code, done.out, scored()) == (0, "", SCORED)
    assert "Wrote 3 rows to scored.csv" in done.err
    assert rows_of(cli(*EACH).out) == rows_of(SCORED)
    assert set(os.listdir()) - {"__pycache__"} == {"crew.yaml", "each_app.py", "leads.csv", "scored.csv"}


def test_json_lines_keep_their_types_and_a_row_without_an_input_fails_alone(cli):
    write_lines("leads.jsonl", [{"city": "Oslo"}, {"name": "Bee", "city": 7}])
    assert cli("run", "crew.yaml", "--each", "leads.jsonl", "--out", "out.jsonl", "--tolerate", "1").code == 0
    bad, good = map(json.loads, Path("out.jsonl").read_text(encoding="utf-8").splitlines())
    assert good == {"city": 7, "name": "Bee", "points": 3, "tags": ["é"], "error": None}
    assert (bad["points"], "mentions {name}" in bad["error"]) == (None, True)


@pytest.mark.parametrize(("tolerate", "code"), [("0", 1), ("1", 1), ("0.25", 1), ("2", 0), ("0.4", 0), ("40%", 0)])
def test_bad_rows_are_tolerated_as_on_a_map_and_every_row_is_written_either_way(cli, tolerate, code):
    Path("leads.csv").write_text(LEADS + "Bad,Rome\nBad,Bern\n")
    Path("scored.csv").write_text("old")
    end = cli(*TO_FILE, "--tolerate", tolerate)
    assert end.code == code
    assert (f"2 of 5 rows failed, and tolerate is {tolerate}" in end.err) == bool(code)
    assert scored().startswith(SCORED + "Bad,Rome,,,")
    assert ["no such lead" in row["error"] for row in rows_of(scored())] == [False] * 3 + [True] * 2
    assert "Rows 4, 5: Scorer failed" in end.err


@pytest.mark.parametrize(("flags", "code"), [("--budget requests=2", 1), ("--limit 2 --key name", 0)])
def test_with_no_store_a_table_that_is_cut_short_says_how_to_go_on(cli, server, tmp_path, flags, code):
    end = cli(*TO_FILE, *flags.split(), "--quiet")
    assert (end.code, [bool(row["points"]) for row in rows_of(scored())]) == (code, [True, True, False])
    assert "failed, and tolerate" not in end.err
    how = re.search(r"--store \S+", end.err)[0].split()
    assert (cli(*TO_FILE, *flags.split()[2:], *how).code, scored(), len(server.requests)) == (0, SCORED, 3)


def test_with_no_store_a_step_may_still_hand_on_what_none_could_keep(cli):
    assert [row["output"] for row in rows_of(cli("run", "each_app.py:locking", *EACH[2:]).out)] == ["false"] * 3


def test_a_workbook_goes_in_and_comes_out(cli):
    pd.read_csv("leads.csv").to_excel("leads.xlsx", sheet_name="May", index=False)
    assert cli("run", "crew.yaml", "--each", "leads.xlsx#May", "--out", "scored.xlsx").code == 0
    assert pd.read_excel("scored.xlsx", engine="openpyxl")["points"].tolist() == [3, 3, 11]


def test_with_a_store_an_edited_table_pays_for_its_new_and_changed_rows_alone(cli, server):
    cli(*TO_FILE, "--store", "runs.db")
    Path("edited.csv").write_text("city;name\nRiga;Dog\nPune;Caterpillar\nCusco;Bee\n")
    again = json.loads(cli("run", "crew.yaml", "--each", "edited.csv", "--store", "runs.db", "--json").out)
    assert (again["usage"]["requests"], again["saved"]["requests"], again["failures"]) == (2, 1, [])
    assert [row["points"] for row in again["output"]] == [3, 11, 3]
    cli(*TO_FILE, "--store", "runs.db")
    assert len(server.requests) == 5
    cli(*TO_FILE, "--store", "runs.db", "--rerun", "Scorer")
    assert len(server.requests) == 8


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + LEADS.replace(",", ";").replace("\n", "\r\n"),
        LEADS.replace(",", "\t"),
        "Leads of May,\n,\n" + LEADS.replace("Bee", ",\n\nBee") + ",\n",
        "sep=|\n" + LEADS.replace(",", "|"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_output(cli, saved):
    Path("leads.csv").write_bytes(saved.encode())
    assert cli(*TO_FILE).code == 0
    assert read_file("scored.csv") == (rows_of(SCORED), [])


def test_text_that_starts_like_a_formula_stays_text_and_a_number_stays_a_number(cli):
    values = ["=1+1", "+A1", "-A1", "@A1", "\t=A1", "-5", "-1.5%", -2, "a=b"]
    write_lines("in.jsonl", [{"value": value, "=sum": 1} for value in values])
    cli("run", "each_app.py:echo", "--each", "in.jsonl", "--out", "scored.csv")
    safe = ["'=1+1", "'+A1", "'-A1", "'@A1", "'\t=A1", "-5", "-1.5%", "-2", "a=b"]
    assert [(row["value"], row["output"]) for row in rows_of(scored())] == list(zip(safe, safe, strict=True))
    assert scored().startswith("value,'=sum,output,error\n")


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.text('a é,;"\r\n\t\u2028'), min_size=1, max_size=8))
def test_any_text_comes_through_a_csv_file_as_it_is(cli, texts):
    write_lines("in.jsonl", [{"value": text} for text in texts])
    cli("run", "each_app.py:echo", "--each", "in.jsonl", "--out", "scored.csv", "--quiet")
    assert [row["output"] for row in rows_of(Path("scored.csv").read_bytes().decode("utf-8-sig"))] == texts


def test_a_new_column_never_replaces_one_of_the_rows_own(cli):
    write_lines("in.jsonl", [{"value": {"value": 1, "error": 2}, "error": "mine"}])
    row = json.loads(cli("run", "each_app.py:echo", "--each", "in.jsonl").out)
    added = {"output_value": 1, "output_output_error": 2, "output_error": None}
    assert row == {"value": {"value": 1, "error": 2}, "error": "mine", **added}


def test_a_column_of_several_words_and_a_shared_input_reach_the_task(cli, server):
    Path("leads.csv").write_text("First name,city\nAnt,Oslo\n")
    assert "Write {item.First name}" in cli("run", "each_app.py:spaced", "--each", "leads.csv").err
    cli("run", "each_app.py:dotted", "--each", "leads.csv", "--input", "sender=Bee")
    assert [request.prompt for request in server.requests] == ["Greet Ant for Bee."]


def test_a_crew_that_is_shown_no_column_is_pointed_out(cli):
    Path("crew.yaml").write_text("agents: [{name: A, task_description: Score this lead.}]")
    assert "names no column" in cli(*EACH, "--quiet").err
    Path("leads.csv").write_text("message\nHello\n")
    assert cli(*EACH, "--quiet").err == ""


def test_rows_that_wait_for_a_person_go_on_with_their_answers(cli):
    asking = ("run", "each_app.py:asking", "--each", "leads.csv", "--store", "runs.db", "--json")
    paused = cli(*asking, "--out", "scored.csv")
    assert (paused.code, scored().count("waits for an answer")) == (3, 3)
    answers = [f"--answer={one['id']}={one['text'].split()[-2]}!" for one in json.loads(paused.out)["questions"]]
    assert [row["output"] for row in json.loads(cli(*asking, *answers).out)["output"]] == [
        "Ant!",
        "Bee!",
        "Caterpillar!",
    ]


def test_after_ctrl_c_the_table_is_written_and_the_same_command_goes_on(cli, server):
    waiting = threading.Event()

    async def reply(request):
        if "Caterpillar" in request.prompt and not waiting.is_set():
            waiting.set()
            await asyncio.sleep(100)
        return score(request)

    server.reply = reply
    Path("crew.yaml").write_text(CREW + "max_concurrency: 1")
    process = spawn(*TO_FILE, "--store", "runs.db")
    assert waiting.wait(60)
    process.send_signal(signal.SIGINT)
    _, err = process.communicate()
    assert (process.returncode, "Traceback" in err) == (130, False)
    assert [row["error"] for row in rows_of(scored())] == ["", "", "not finished: the run was interrupted"]
    assert (cli(*TO_FILE, "--store", "runs.db").code, scored(), len(server.requests)) == (0, SCORED, 4)


def test_if_the_disk_is_full_the_old_output_stays_and_the_table_goes_to_stdout(cli, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    Path("scored.csv").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    end = cli(*TO_FILE)
    assert (end.code, scored(), rows_of(end.out), "No space left" in end.err) == (1, "old", rows_of(SCORED), True)
    assert not list(Path().glob("*.partial"))


def test_a_large_table_shows_a_few_lines_of_progress(cli):
    write_lines("in.jsonl", [{"value": number} for number in range(300)])
    end = cli("run", "each_app.py:echo", "--each", "in.jsonl", "--out", "scored.csv")
    assert "300 of 300 items" in end.err
    assert len(end.err.splitlines()) < 20


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--each leads.csv --out ./leads.csv", "would replace the input"),
        ("--each leads.csv --out link.csv", "would replace the input"),
        ("--each leads.csv --out crew.yaml", "End its name in"),
        ("--each leads.csv --out nowhere/scored.csv", "its folder is missing"),
        ("--each leads.csv --tolerate 1.5", "Give a count"),
        ("--each leads.csv --chat", "Leave out"),
        ("--each leads.csv --limit 0", "from 1 up"),
        ("--each leads.csv --key email", "nothing in email"),
        ("--each leads.csv --input city=Rome", "'city' is both a column and an input"),
        ("--each absent.csv", "Can't read absent.csv"),
        ("--each other.csv", "mentions {name}, which is not an input (Name, city)"),
        ("--each header.csv", "has no rows"),
        ("--each ragged.csv", "Line 5 has more cells"),
        ("--each broken.jsonl", "Line 2 is no JSON object"),
    ],
)
def test_a_mistake_is_refused_before_any_call(cli, server, flags, cause):
    Path("link.csv").symlink_to("leads.csv")
    Path("other.csv").write_text("Name,city\nAnt,Oslo")
    Path("header.csv").write_text("name,city\n")
    Path("ragged.csv").write_text(LEADS + "Dog,Riga,Latvia")
    Path("broken.jsonl").write_text('{"name": "Ant"}\n{"name"')
    end = cli("run", "crew.yaml", *flags.split())
    assert (end.code, end.out, server.requests, Path("leads.csv").read_text()) == (2, "", [], LEADS)
    assert cause in end.err
