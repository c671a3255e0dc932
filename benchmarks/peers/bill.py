"""What one job costs, with a crash half way and then an edit: python benchmarks/peers/bill.py [ROWS]

The method is in this folder's README.md. Each attempt is a process of its own, in its library's environment.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

from environments import CONTESTANTS, HOME, QUIET, ROOT, install

sys.path.insert(0, str(ROOT))
from tests.model_server import ModelServer, Say, tool_call
from tests.models.batch_server import BatchServer

JOBS = Path(__file__).with_name("bill_jobs.py")
PRICE = (3, 15)  # Dollars for a million tokens, read and written.
PAGE = 2_000  # The tokens of each prompt, beside its own words. They stand for instructions and a tool's result.
REPLY = 200
ROWS = {
    "microcrew": ("microcrew", "a store"),
    "microcrew_batch": ("microcrew", "a store, and `batch=True`"),
    "agno": ("agno", "`cache_response=True`"),
    "langgraph": ("langgraph", "a `CachePolicy` on each task, in SQLite"),
    "openai_agents": (
        "openai-agents",
        "none of its own, so the script caches each agent's answers",
    ),
}


def bill(job, rows):
    """The requests that each of the three attempts paid for, and the dollars in all."""
    paid, dollars, half_way = [], [], threading.Event()

    def reply(request):
        server.requests.clear()
        paid[-1] += 1
        read = PAGE + len(request.prompt) // 4
        dollars.append((read * PRICE[0] + REPLY * PRICE[1]) / 1e6 / (2 if job.endswith("batch") else 1))
        if sum(paid) == rows * 3 // 2:
            half_way.set()
        number = re.search(r"lead (\d+)", request.prompt)[1]
        if request.get("tools") and request["messages"][-1]["role"] != "tool":
            return Say(calls=[tool_call("look_up", number=int(number))], usage=(read, REPLY))
        return Say(f"{'Strictly, l' if 'strict' in request.prompt else 'L'}ead {number}.", usage=(read, REPLY))

    python, env = CONTESTANTS[ROWS[job][0]].python, QUIET | {"PATH": os.defpath, "HOME": str(HOME)}
    server = BatchServer("groq", reply) if job.endswith("batch") else ModelServer(reply)
    with server, tempfile.TemporaryDirectory() as folder:
        for attempt, scorer in enumerate(("You score.", "You score.", "You score, and are strict.")):
            paid.append(0)
            command = [python, JOBS, job, server.root, server.key, str(rows), scorer]
            with subprocess.Popen(command, cwd=folder, env=env, stdout=subprocess.DEVNULL) as process:
                while attempt == 0 and process.poll() is None:
                    if half_way.wait(0.01):
                        process.kill()
            if attempt and process.returncode:
                sys.exit(f"{job} failed, or did not give every row its answer.")
    return paid, sum(dollars)


if __name__ == "__main__":
    rows = int(sys.argv[1]) if sys.argv[1:] else 1_000
    print(
        "| | its remedy | until the crash | after it | after the edit | requests | dollars |",
        "| --- " * 7 + "|",
        sep="\n",
    )
    for job, (name, remedy) in ROWS.items():
        install(CONTESTANTS[name].environment)
        paid, dollars = bill(job, rows)
        figures = " | ".join(f"{count:,}" for count in (*paid, sum(paid)))
        print(f"| {CONTESTANTS[name].label} | {remedy} | {figures} | {dollars:.2f} |", flush=True)
