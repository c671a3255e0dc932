"""A stored crew with tools, a loop and a map, which kills its own process at the nth chance."""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

from microcrew import Agent, Crew, Loop, Map, step, tool
from microcrew.testing import ScriptedLLM, call

folder, chances = Path(sys.argv[1]), iter(range(int(sys.argv[2]), -1000, -1))


def chance(*_):
    if next(chances) == 0:  # after a random moment, so that it also strikes in the middle of a write
        threading.Timer(float(sys.argv[3]), os.kill, (os.getpid(), signal.SIGKILL)).start()


def did(*what):
    with open(folder / "log", "a") as log:
        log.write(json.dumps(what) + "\n")
    chance()
    time.sleep(0.001)


@tool(approve=True)
def double(n: int, path: str):
    did("tool", path)
    return n * 2


def reply(request):
    did("model", request.path, len(request.messages))
    if request.tools and request.messages[-1].role == "user":
        return call("double", n=len(request.prompt), path=repr(request.path))
    return f"{request.agent}: {sum(request.prompt.encode())}"


def approve(question):
    did("asked", question.text)
    return True


with Crew(llm=ScriptedLLM(reply), store=folder / "runs.db", on_question=approve, verbose=False) as crew:

    @step
    def split(text) -> list[str]:
        did("step")
        return [text + letter for letter in "abcd"]

    with Map() as each:
        Agent("worker", "", "Work on {item}.", tools=double)
    with Loop() as review:
        Agent("writer", "", "Write.", tools=double) >> Agent("critic", "", "Judge.")
    Agent("planner", "", "Plan.") >> split >> each >> review

print(crew.run(run_id="only"), flush=True)
os._exit(0)
