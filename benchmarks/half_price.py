"""A crew of two agents, one with a tool, through a stand-in for Groq's batch API.

    python benchmarks/half_price.py table [ROWS]    the batches, the table and the cost, against live calls
    python benchmarks/half_price.py kills [KILLS]   kill -9 at seeded random moments, and run again
    python benchmarks/half_price.py memory [ROWS]   peak memory, with the second agent alone, as in large_map.py

Each run is a process of its own. It exits with 1 if a target is missed.
"""

import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from pathlib import Path

MAX_MB = 500


def run_rows(url, key, folder, count, mode):
    from microcrew import LLM, Agent, Crew
    from microcrew._models import batch
    from microcrew._values import digest

    log = os.open(f"{folder}/tools.log", os.O_WRONLY | os.O_APPEND | os.O_CREAT)

    def look_up(number: int) -> str:
        """Look a lead up."""
        os.write(log, b"%d\n" % number)
        return f"{number} staff"

    batch.FIRST_POLL, batch.LISTING_DELAY = 0.02, 0.5
    llm = LLM("groq:test-model", base_url=url, api_key=key, price=(1, 2), batch=mode != "live")
    with Crew(llm=llm, store=f"{folder}/{mode}.db", verbose=False) as crew:
        scorer = Agent("Scorer", "You score.", "Score lead {n}.")
        if mode != "scorer":
            Agent("Researcher", "You research.", "Study lead {n}.", tools=look_up) >> scorer
    rows = [{"n": number} for number in range(int(count))]
    print("ready", flush=True)
    table = crew.each(rows, run_id="leads")
    outputs = [row["output"] for row in table.rows]
    assert outputs == [f"Score {row['n']}" for row in rows], table.result.error
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    figures = {"table": digest(outputs), "cost": table.usage.cost, "mb": int(peak.split()[1]) / 1024}
    print(json.dumps(figures | {"cpu": time.process_time()}))


def start(server, folder, count, mode="batch"):
    command = [sys.executable, __file__, "run", server.root, server.key, folder, str(count), mode]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def finish(process):
    return json.loads(process.communicate()[0].splitlines()[-1])


def table(server, folder, count=10_000):
    batched, live = (finish(start(server, folder, count, mode)) for mode in ("batch", "live"))
    print(f"batches: {server.sizes}\nin batches: {batched}\nlive: {live}")
    is_half = abs(batched["cost"] / live["cost"] - 0.5) < 1e-9
    return len(server.sizes) == 3 and batched["table"] == live["table"] and is_half


def memory(server, folder, count=100_000):
    figures = finish(start(server, folder, count, "scorer"))
    print(f"{len(server.sizes)} batches, {figures['cpu']:.0f} s of CPU, {figures['mb']:.0f} MB (target {MAX_MB})")
    return figures["mb"] < MAX_MB


def kills(server, folder, count=50, rows=30):
    """Each kill comes up to 60 ms after a random one of the run's next ten requests to the service."""
    from microcrew import Store

    chance, killed, tables, repeated, in_flight = random.Random(28), 0, 0, 0, 0
    while killed < count:
        tables += 1
        place, finished = tempfile.mkdtemp(dir=folder), set()
        log = Path(place, "tools.log")
        while True:
            log.write_text("")
            steps, delay, reached = iter(range(chance.randrange(10))), chance.uniform(0, 0.06), threading.Event()
            server.before = lambda _, steps=steps, reached=reached: reached.set() if next(steps, -1) < 0 else None
            process = start(server, place, rows)
            while process.poll() is None and not reached.wait(0.05):
                pass
            if killed < count:
                time.sleep(delay)
                process.kill()
            process.communicate()
            ran = set(map(int, log.read_text().split()))
            repeated += len(ran & finished)
            with Store(f"{place}/batch.db") as store:
                run = store.claim("leads")
                finished |= {int(n) for text in run.outcomes.values() for n in re.findall(r'"(\d+) staff"', text)}
                run.close()
            in_flight += len(ran - finished)
            if process.returncode != -signal.SIGKILL:
                assert process.returncode == 0
                break
            killed += 1
    sent = Counter(line for lines in server.submitted for line in lines)
    twice = sum(times > 1 for times in sent.values())
    print(f"{killed} kills over {tables} tables: {len(sent)} requests in {len(server.sizes)} batches, {twice} twice")
    print(f"finished tools run again: {repeated}; caught in flight: {in_flight}; files left: {len(server.files)}")
    return len(sent) == 3 * rows * tables and not (twice or repeated)


def main(name, *size):
    sys.path.insert(0, str(Path(__file__).parents[1]))
    from tests.models.batch_server import BatchServer
    from tests.models.test_batch import leads

    def reply(request):
        server.requests.clear()
        said = leads(request)
        said.text = said.text.partition("\u2028")[0]
        return said

    with BatchServer("groq", reply) as server, tempfile.TemporaryDirectory() as folder:
        return {"table": table, "kills": kills, "memory": memory}[name](server, folder, *map(int, size))


if __name__ == "__main__":
    if sys.argv[1:2] == ["run"]:
        run_rows(*sys.argv[2:])
    else:
        sys.exit(not main(*sys.argv[1:] or ["table"]))
