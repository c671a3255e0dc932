"""Going on with a run that a release began, and noting what that took. The release and the tests both do this."""

import gzip
import json
import sqlite3
from collections import Counter
from contextlib import closing
from pathlib import Path

import microcrew
from microcrew import Store
from tests.released import programs

if hasattr(microcrew, "Human"):  # one test imports this file under 9ce542e itself
    from tests.released import later_programs  # it adds to `programs.PROGRAMS`

HERE = Path(__file__).parent
CONVERTED_MODEL = "HuggingFaceTB--SmolLM2-1.7B-Instruct.v1.gguf"
RELEASES = sorted(file.parent.name for file in HERE.glob("*/runs.json.gz"))


def kept(release, name):
    return json.loads(gzip.decompress((HERE / release / name).read_bytes()))


def stand_in_settings(server):
    """The variables that send every provider to a server on loopback."""
    settings = {"STAND_IN": server.root, "OLLAMA_HOST": server.root}
    for provider in ("GROQ", "CEREBRAS", "GEMINI", "OPENAI", "ANTHROPIC"):
        settings[f"{provider}_API_KEY"] = server.key
        settings[f"{provider}_BASE_URL"] = server.root
    return settings


def restore(dump, database):
    with closing(sqlite3.connect(database)) as db:
        db.executescript(gzip.decompress(dump.read_bytes()).decode())


def handbook():
    """A folder for `Documents`."""
    folder = Path("handbook")
    folder.mkdir()
    for name, text in later_programs.HANDBOOK.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder


def answers_to(questions):
    return {question.id: True if question.approval else "Oslo" for question in questions}


def go_on(name, store=None, **options):
    """Runs a program, and returns its outputs and all the work that was not replayed."""
    crew, events = programs.build(name, store), []
    crew.on_event = events.append
    programs.done.clear()
    goal = programs.PROGRAMS[name].inputs if name.endswith("meta") else None  # a crew finds its inputs in the run
    result = crew.run(goal, **options)
    calls = [event for event in events if event.kind in ("model_finished", "tool_finished", "step_finished")]
    return {
        "status": result.status,
        "output": repr(result.output),
        "nodes": {node: [result[node].status, repr(result[node].output)] for node in result},
        "done": sorted(programs.done),
        "not replayed": sorted(f"{call.kind} {list(call.path)}" for call in calls if not call.reused),
    }


def go_on_in_store(name, place="runs.db"):
    with Store(place) as store:
        questions = store.events(name)[-1].questions
    return go_on(name, place, run_id=name, answers=answers_to(questions))


def next_turn(place="runs.db"):
    """What the model is shown at the next turn of the stored conversation."""
    crew = programs.build("chat", place)
    crew.run("And my age?", session="ada")
    return [[message.role, message.content] for message in crew.llm.requests[0].messages]


def contents(name, place="runs.db"):
    """What the store says about a run, before anybody goes on with it."""
    with Store(place) as store:
        (run,) = store.runs(run_id=name)
        events = store.events(name)
    end = events[-1]
    replies = [event.reply.message.content for event in events if event.kind == "model_finished"]
    return {
        "run": [run.crew, run.status, run.session, run.updated],
        "events": dict(Counter(event.kind for event in events)),
        "inputs": events[0].inputs,
        "replies": replies,
        "tool results": [event.result for event in events if event.kind == "tool_finished"],
        "end": [end.status, end.output, end.error, end.usage.input_tokens, end.usage.output_tokens, end.usage.requests],
        "questions": [[asked.id, asked.text, asked.node, asked.approval] for asked in end.questions],
    }
