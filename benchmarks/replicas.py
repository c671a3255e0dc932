"""Whether two replicas on PostgreSQL carry many users' conversations through the death of one.

    python benchmarks/replicas.py [--users 200] [--store ADDRESS] [--keys] [--restart]

Each user has one conversation, under the same session id as all the others: a greeting, a request for a refund, its
approval, and a last message whose reply must hold their own history and nobody else's. Each message goes to a replica
chosen at random, and is sent again to the other if the connection breaks. With --keys it has an Idempotency-Key.

The model is a stand-in on loopback. It answers the greetings only once all are waiting, so the conversations really
are in flight together. One replica gets `kill -9` when the model is asked to follow up on half of the refunds.
With --restart, the database crashes and starts again at that moment instead.
With no --store, a PostgreSQL server is started for the run, which needs `pg_ctl` on the path.
"""

import argparse
import asyncio
import random
import shutil
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path

import aiohttp

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.model_server import ModelServer, tool_call
from tests.postgres_server import PostgresServer
from tests.serve.serving import process

REPLICA = """
import sys
from microcrew import LLM, Agent, Crew, Input, tool
from microcrew.serve import serve

@tool(approve=True)
def refund(user: Input[str]) -> str:
    "Refund the user's order."
    with open("refunds", "a") as file:
        print(user, file=file)
    return f"Refunded {user}"

with Crew("shop", llm=LLM("stand-in", base_url=sys.argv[1]), store=sys.argv[2]) as crew:
    Agent("Clerk", "", "{message}", tools=refund)
serve(crew, port=0, identify=lambda request: request.headers.get("x-user"))
"""


class Trial:
    def __init__(self, users: int, keys: bool) -> None:
        self.users, self.keys = users, keys
        self.greetings = asyncio.Barrier(users)
        self.finished: set[str] = set()  # the users whose refund the model has heard of
        self.finished_at_kill: set[str] = set()
        self.strike = None
        self.counts: Counter[str] = Counter()

    async def model(self, request):
        last = request["messages"][-1]
        if last["content"].startswith("I am"):
            await self.greetings.wait()
        if last["role"] == "tool":
            self.finished.add(last["content"].removeprefix("Refunded "))
            if len(self.finished) >= self.users // 2 and not self.finished_at_kill:
                self.finished_at_kill = set(self.finished)
                self.strike()
        await asyncio.sleep(random.uniform(0, 0.5))
        if last["role"] == "tool":
            return last["content"]
        if last["content"] == "refund":
            return tool_call("refund")
        return "|".join(message["content"] for message in request["messages"] if message["role"] == "user")

    async def send(self, http: aiohttp.ClientSession, urls: list[str], user: str, query: str) -> dict:
        headers = {"X-User": user, "Idempotency-Key": query} if self.keys else {"X-User": user}
        for url in [random.choice(urls), urls[-1]]:
            try:
                async with http.post(
                    f"{url}/agent", json={"session_id": "s", "query": query}, headers=headers
                ) as reply:
                    return await reply.json()
            except aiohttp.ClientConnectorError:
                pass
            except aiohttp.ClientError:
                self.counts["sent again"] += 1
        return {}

    async def talk(self, http: aiohttp.ClientSession, urls: list[str], user: str) -> None:
        script = {
            f"I am {user}": f"I am {user}",
            "refund": "Allow refund with {}? (yes/no)",
            "yes": f"Refunded {user}",
            "bye": f"I am {user}|refund|bye",
        }
        for query, right in script.items():
            reply = await self.send(http, urls, user, query)
            if reply.get("response") != right:
                self.counts["wrong"] += 1
                print(f"{user} said {query!r} and got {reply}")
        async with http.get(f"{urls[-1]}/runs/{reply.get('run_id')}", headers={"X-User": "stranger"}) as peek:
            self.counts["seen"] += peek.status != 404

    async def hold_all(self, urls: list[str]) -> None:
        patient = aiohttp.ClientTimeout(total=900)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=patient) as http:
            await asyncio.gather(*(self.talk(http, urls, f"user-{number}") for number in range(self.users)))

    def report(self, refunds: Counter[str], seconds: float) -> bool:
        twice = {user for user, count in refunds.items() if count > 1}
        repeated = twice & self.finished_at_kill
        missing = self.users - len(refunds)
        print(f"{self.users * 4} messages in {seconds:.1f} s; the kill cut off {self.counts['sent again']}")
        print(f"wrong or lost replies: {self.counts['wrong']}; runs that a stranger saw: {self.counts['seen']}")
        print(f"refunds missing: {missing}; finished and repeated: {len(repeated)}")
        print(f"refunds in flight at the kill, and so made again: {len(twice - repeated)}")
        return not (self.counts["wrong"] or self.counts["seen"] or missing or repeated)


def restart(server: PostgresServer) -> None:
    server.crash()
    server.start()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=200)
    parser.add_argument("--store", help="an empty store")
    parser.add_argument("--keys", action="store_true")
    parser.add_argument("--restart", action="store_true")
    args = parser.parse_args()
    if args.store and args.restart:
        parser.error("--restart crashes the database, so it takes no --store")
    trial = Trial(args.users, args.keys)
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        server = None if args.store else stack.enter_context(PostgresServer(shutil.which("pg_ctl"), fsync=True))
        store = args.store or server.emptied()
        stand_in = stack.enter_context(ModelServer(trial.model))
        replicas = [stack.enter_context(process("-c", REPLICA, stand_in.url, store, cwd=folder)) for _ in range(2)]
        trial.strike = threading.Thread(target=restart, args=[server]).start if args.restart else replicas[0][0].kill
        started = time.perf_counter()
        asyncio.run(trial.hold_all([str(http.base_url) for _, http in replicas]))
        held = trial.report(Counter(Path(folder, "refunds").read_text().split()), time.perf_counter() - started)
    sys.exit(not held)


if __name__ == "__main__":
    main()
