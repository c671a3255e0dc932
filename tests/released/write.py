"""Writes a release's folder, with that release's own code. README.md has the command."""

import asyncio
import gzip
import json
import os
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import chdir, closing, suppress
from pathlib import Path

from fastapi.testclient import TestClient
from temporalio.client import Client

import microcrew
from microcrew import RunError
from microcrew.cli import main as command
from microcrew.evals import evaluate
from microcrew.serve import create_app
from microcrew.testing import RecordedLLM
from microcrew.toolkits import Documents, Memory, Tasks
from tests.model_server import ModelServer, Raw
from tests.postgres_server import PostgresServer
from tests.released import later_programs, programs, runs, surface
from tests.released.begin import ON_TEMPORAL
from tests.temporal.cluster import dev_server

STORED = [name for name in programs.PROGRAMS if name != "large_map"]


def pack(file, text):
    for place in (Path.cwd(), runs.HERE.parents[1], Path(microcrew.__file__).parents[1]):
        assert str(place) not in text, f"{file} would hold the path {place}"
    file.write_bytes(gzip.compress(text.encode(), mtime=0))


def dump(database, file):
    with closing(sqlite3.connect(database)) as db:
        names = ("application_id", "user_version", "journal_mode")
        marks = [f"PRAGMA {name} = {db.execute(f'PRAGMA {name}').fetchone()[0]};" for name in names]
        pack(file, "\n".join([*marks, *db.iterdump(), ""]))


def as_a_served_crew(request):
    """The stand-in's reply to a `Remote`. A model gets the usual one."""
    if request.path != "/runs":
        return None
    if "answers" in request:
        return Raw(200, {"run_id": "far", "status": "done", "output": {"in stock": 3}, "questions": []})
    question = {"id": "q1", "text": "Which branch?", "node": "Far", "approval": False}
    return Raw(200, {"run_id": "far", "status": "paused", "output": None, "questions": [question]})


def leave_served_conversations_waiting():
    """One is known by its session. The other is known by the history that a front end holds, which is returned."""
    messages = [{"role": "user", "content": "Write to Ann."}]
    with TestClient(create_app(programs.build("approval", "runs.db"))) as http:
        http.post("/agent", json={"session_id": "bob", "query": "Write to Ann."}).raise_for_status()
        reply = http.post("/v1/chat/completions", json={"messages": messages}).json()
    return [*messages, reply["choices"][0]["message"]]


def run_programs(place):
    for name in STORED:
        programs.trouble["wren"] = "fails" if name == "half_a_map" else None
        session = {"session": "ada"} if name == "chat" else {}
        with suppress(RunError):
            programs.build(name, place).run(programs.PROGRAMS[name].inputs, run_id=name, **session)
    programs.build("chat", place).run("What is my name?", session="ada", run_id="second turn")
    programs.trouble.clear()


def write_store(folder):
    Path("crew.yaml").write_text(programs.CREW_YAML, encoding="utf-8")
    shutil.copy("crew.yaml", folder)
    run_programs("runs.db")
    assert command(later_programs.each_lead(folder / "leads_out.csv")) == 0
    evaluate(later_programs.sorter(), later_programs.CASES, store="runs.db", verbose=False)
    chat_history = leave_served_conversations_waiting()
    dump("runs.db", folder / "runs.sql.gz")
    shutil.copytree("written", folder / "written")

    stored = {name: {"stored": runs.contents(name), "going on": runs.go_on_in_store(name)} for name in STORED}
    noted = {"python": sys.version_info[:2], "runs": stored, "next turn": runs.next_turn(), "chat": chat_history}
    pack(folder / "runs.json.gz", json.dumps(noted, indent=1))


def write_postgres(folder):
    with PostgresServer("pg_ctl") as server, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        shutil.copy(folder / "crew.yaml", ".")
        address = server.address("postgres")
        run_programs(address)
        pg_dump = ["pg_dump", "--schema=microcrew", "--inserts", "--no-owner", address]
        lines = subprocess.run(pg_dump, capture_output=True, text=True, check=True).stdout.split("\n")
        stored = {
            name: {"stored": runs.contents(name, address), "going on": runs.go_on_in_store(name, address)}
            for name in STORED
        }
    pack(folder / "postgres.sql.gz", "\n".join(line for line in lines if not line.startswith("\\")))  # psql's commands
    pack(folder / "postgres.json.gz", json.dumps(stored, indent=1))


def write_recording(folder):
    llm = RecordedLLM(folder / "recording.json", programs.model(Sorter=["bird"]))
    evaluate(later_programs.sorter(llm), later_programs.CASES, verbose=False)


def write_index(folder):
    Documents(runs.handbook(), "index.db").search("kettle")
    dump("index.db", folder / "index.sql.gz")


def write_toolkit_files(folder):
    tasks = Tasks("kept.db")
    tasks.add_task("Send the invoice", due="2099-03-01 09:30")
    tasks.add_task("Buy thé")
    tasks.add_task("Water the plants")
    tasks.complete_task("plants")
    Memory("kept.db").remember("The user is allergic to peanuts.")
    Memory("kept.db").remember("The user drives a blue hatchback.")
    dump("kept.db", folder / "toolkits.sql.gz")


def write_plan(folder):
    meta = programs.build("meta")
    meta.run("Square a number.")
    shutil.copy(meta.save("plan.yaml"), folder)


def write_surface(folder):
    (folder / "surface.txt").write_text(surface.as_text(surface.surface()), encoding="utf-8")


async def histories(engine):
    """Each run's history, and that of its first child workflow."""
    client, found = await Client.connect(engine.removeprefix("temporal://")), {}
    for name in ON_TEMPORAL:
        found[name] = await client.get_workflow_handle(name).fetch_history()
        started = [event.child_workflow_execution_started_event_attributes for event in found[name].events]
        children = [child.workflow_execution.workflow_id for child in started if child.workflow_execution.workflow_id]
        if children:
            found[f"{name}.child"] = await client.get_workflow_handle(children[0]).fetch_history()
    return {name: {"id": history.workflow_id, "history": history.to_json_dict()} for name, history in found.items()}


def write_histories(folder):
    with dev_server("temporal") as engine:
        subprocess.run([sys.executable, "-m", "tests.released.begin", engine], check=True)
        text = json.dumps(asyncio.run(histories(engine))).replace(f"@{socket.gethostname()}", "@host")
    pack(folder / "histories.json.gz", text)


def main(release):
    folder = runs.HERE / release
    folder.mkdir()  # what a release has written is never written again
    print(f"Writing {folder} with {Path(microcrew.__file__).parent}")
    with ModelServer(as_a_served_crew) as server, tempfile.TemporaryDirectory() as scratch, chdir(scratch):
        os.environ.update(runs.stand_in_settings(server))
        stores = (write_store, write_postgres, write_histories)
        for write in (*stores, write_recording, write_index, write_toolkit_files, write_plan, write_surface):
            write(folder)


if __name__ == "__main__":
    main(sys.argv[1])
