"""Whether the service holds 200 conversations at once, with no error and flat memory.

    python benchmarks/conversations.py [--store] [--waves 20]
    python benchmarks/conversations.py --growth

Each wave is 200 new conversations of three messages: a request, the answer to the agent's question, and a follow-up.
Every reply is checked against its own conversation. The model is a stand-in on loopback that answers only once all
200 are waiting for it, so a wave can't end unless they really are in flight together.

--growth measures the CPU time of one message instead, in an SQLite store whose every run is of that same session.
"""

import argparse
import asyncio
import sqlite3
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

import aiohttp
import psutil

sys.path.insert(0, str(Path(__file__).parents[1]))
from microcrew.serve import create_app
from tests.model_server import ModelServer, tool_call
from tests.serve.serving import crew_of, process, say, served

AT_ONCE = 200
SERVER = """
import sys
from microcrew import LLM, Agent, Crew
from microcrew.serve import serve
from microcrew.toolkits import ask_user

with Crew(llm=LLM("stand-in", base_url=sys.argv[1]), store=sys.argv[2] or None) as crew:
    Agent("Clerk", "", "{message}", tools=ask_user)
serve(crew, port=0)
"""
together = asyncio.Barrier(AT_ONCE)


async def model(request):
    await together.wait()
    said = [message["content"] for message in request["messages"] if message["role"] in ("user", "tool")]
    return "|".join(said) if said[1:] else tool_call("ask_user", question=f"Where, {said[0]}?")


async def talk(http: aiohttp.ClientSession, name: str) -> int:
    """How many of a conversation's replies were wrong."""
    wrong, said = 0, f"{name}|at {name}"
    for query, right in ((name, f"Where, {name}?"), (f"at {name}", said), ("bye", f"{said}|bye")):
        async with http.post("/agent", json={"session_id": name, "query": query}) as reply:
            wrong += (await reply.json()).get("response") != right
    return wrong


async def measure(url: str, server: psutil.Process, stand_in: ModelServer, waves: int) -> bool:
    wrong, sizes, started = 0, [], time.perf_counter()
    async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as http:
        for wave in range(waves):
            wrong += sum(await asyncio.gather(*(talk(http, f"{wave}-{number}") for number in range(AT_ONCE))))
            sizes.append(server.memory_info().rss / 2**20)
            stand_in.requests.clear()
    messages, growth = waves * AT_ONCE * 3, sizes[-1] / sizes[waves // 2 - 1] - 1
    print(f"{messages:,} messages, {messages / (time.perf_counter() - started):.0f} a second, {wrong} wrong")
    print("MiB after each wave:", *(f"{size:.0f}" for size in sizes))
    print(f"growth over the second half: {growth:.1%} (flat is under 5%)")
    return not wrong and growth < 0.05


def cost_of_a_message(runs: int) -> float:
    """Milliseconds of CPU, the client's included. The earlier runs are copies of one, each with a note."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "runs.db")
        with served(create_app(crew_of(lambda _: "Hello", store=path))) as http:
            say(http, "first")
            with closing(sqlite3.connect(path)) as db, db:
                db.execute(
                    "WITH RECURSIVE copy(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM copy WHERE n < ?)"
                    " INSERT INTO runs SELECT 'copy ' || n, crew, 'done', session, updated - n, usage, attempt, 0,"
                    " NULL, opening, ending FROM copy, (SELECT * FROM runs LIMIT 1)",
                    [runs],
                )
                db.execute("INSERT INTO notes SELECT id, id, 'null', updated FROM runs")
            started = time.process_time()
            for number in range(50):
                say(http, f"message {number}")
            return (time.process_time() - started) / 50 * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--store", action="store_true", help="keep the runs in a file")
    parser.add_argument("--waves", type=int, default=20)
    parser.add_argument("--growth", action="store_true")
    args = parser.parse_args()
    if args.growth:
        for runs in (1_000, 100_000):
            print(f"{runs:,} runs: {cost_of_a_message(runs):.1f} ms a message")
        return
    with (
        tempfile.TemporaryDirectory() as folder,
        ModelServer(model) as stand_in,
        process("-c", SERVER, stand_in.url, "runs.db" if args.store else "", cwd=folder) as (child, http),
    ):
        held = asyncio.run(measure(str(http.base_url), psutil.Process(child.pid), stand_in, args.waves))
    sys.exit(not held)


if __name__ == "__main__":
    main()
