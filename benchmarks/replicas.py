"""Whether two replicas on PostgreSQL carry many users' conversations through a kill, a deploy and an outage.

    python benchmarks/replicas.py [--users 200] [--store ADDRESS] [--keys] [--away 180]

Each user has one conversation, under the same session id as all the others: a greeting, a request for a refund, its
approval, and a last message whose reply must hold their own history and nobody else's. Each message goes to a replica
chosen at random, and is sent again if it gets no reply or a 503. With --keys it has an Idempotency-Key. A user who is
asked about a refund that is in doubt approves it again, which shows whether `call_id()` would have told the repeat.

The model is a stand-in on loopback. It answers the greetings only once all are waiting, so the conversations really
are in flight together. There are three rounds, and each strikes when the model has heard of a third of the refunds:
one replica gets `kill -9`; one gets SIGTERM; the database crashes, and stays away for --away seconds.
With no --store, a PostgreSQL server is started for the run, which needs `pg_ctl` on the path. With one, the last
round is left out.
"""

import argparse
import asyncio
import random
import shutil
import signal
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
import sys, time
from microcrew import LLM, Agent, Crew, Input, call_id, tool
from microcrew.serve import serve

@tool(approve=True)
def refund(user: Input[str]) -> str:
    "Refund the user's order."
    with open("refunds", "a") as file:
        print(user, call_id(), file=file)
    time.sleep(0.3)
    return f"Refunded {user}"

with Crew("shop", llm=LLM("stand-in", base_url=sys.argv[1]), store=sys.argv[2]) as crew:
    Agent("Clerk", "", "{message}", tools=refund)
serve(crew, port=0, identify=lambda request: request.headers.get("x-user"))
"""


class Trial:
    def __init__(self, name: str, users: int, keys: bool, strike) -> None:
        self.users, self.keys = [f"{name}-{number}" for number in range(users)], keys
        self.greetings = asyncio.Barrier(users)
        self.heard = 0  # of how many refunds the model has been told
        self.strike = threading.Thread(target=strike)
        self.counts: Counter[str] = Counter()
        self.approvals: Counter[str] = Counter()

    async def model(self, request):
        last = request["messages"][-1]
        if last["content"].startswith("I am"):
            await self.greetings.wait()
        if last["role"] == "tool":
            self.heard += 1
            if self.heard == len(self.users) // 3:
                self.strike.start()
        await asyncio.sleep(random.uniform(0, 0.5))
        if last["role"] == "tool":
            return last["content"]
        if last["content"] == "refund":
            return tool_call("refund")
        return "|".join(message["content"] for message in request["messages"] if message["role"] == "user")

    async def send(self, http: aiohttp.ClientSession, urls: list[str], user: str, query: str) -> dict:
        headers = {"X-User": user, "Idempotency-Key": query} if self.keys else {"X-User": user}
        body = {"session_id": "s", "query": query}
        while True:
            try:
                async with http.post(f"{random.choice(urls)}/agent", json=body, headers=headers) as reply:
                    if reply.status != 503:
                        return await reply.json()
            except aiohttp.ClientConnectorError:
                continue
            except aiohttp.ClientError:
                pass
            self.counts["sent again"] += 1
            await asyncio.sleep(0.5)

    async def talk(self, http: aiohttp.ClientSession, urls: list[str], user: str) -> None:
        script = {
            f"I am {user}": f"I am {user}",
            "refund": f'Allow refund with {{"user": "{user}"}}? (yes/no)',
            "yes": f"Refunded {user}",
            "bye": f"I am {user}|refund|bye",
        }
        self.approvals[user] = 1
        for query, right in script.items():
            reply = await self.send(http, urls, user, query)
            while doubts := [question for question in reply.get("questions", ()) if question["in_doubt"]]:
                self.approvals[user] += 1
                reply = await self.send(http, urls, user, f"yes {doubts[0]['id']}")
            if reply.get("response") != right:
                self.counts["wrong"] += 1
                print(f"{user} said {query!r} and got {reply}")
        async with http.get(f"{urls[-1]}/runs/{reply.get('run_id')}", headers={"X-User": "stranger"}) as peek:
            self.counts["seen"] += peek.status != 404

    async def hold_all(self, urls: list[str]) -> None:
        patient = aiohttp.ClientTimeout(total=900)
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=patient) as http:
            await asyncio.gather(*(self.talk(http, urls, user) for user in self.users))

    def report(self, refunds: list[str], seconds: float) -> bool:
        """Each of `refunds` is a user and a call's id."""
        made = Counter(line.split()[0] for line in refunds)
        unasked, missing = (made - self.approvals).total(), len(self.users) - len(made)
        under_new_id = len(set(refunds)) - len(made)
        print(f"  {len(self.users) * 4} messages in {seconds:.1f} s; {self.counts['sent again']} were sent again")
        print(f"  wrong or lost replies: {self.counts['wrong']}; runs that a stranger saw: {self.counts['seen']}")
        print(f"  refunds missing: {missing}; in doubt, and asked about: {self.approvals.total() - len(self.users)}")
        print(f"  repeated unasked: {unasked}; repeated under another call_id(): {under_new_id}", flush=True)
        return not (self.counts["wrong"] or self.counts["seen"] or missing or unasked or under_new_id)


def hold_round(name: str, args: argparse.Namespace, server: PostgresServer | None) -> bool:
    def strike() -> None:
        if name == "outage":
            server.crash()
            time.sleep(args.away)
            server.start()
        else:
            replicas[0][0].send_signal(getattr(signal, name))

    print(name)
    trial = Trial(name, args.users, args.keys, strike)
    store = args.store or server.emptied()
    with tempfile.TemporaryDirectory() as folder, ModelServer(trial.model) as stand_in, ExitStack() as stack:
        replicas = [stack.enter_context(process("-c", REPLICA, stand_in.url, store, cwd=folder)) for _ in range(2)]
        for child, _ in replicas:  # A full pipe would stop it.
            threading.Thread(target=child.stderr.read, daemon=True).start()
        started = time.perf_counter()
        asyncio.run(trial.hold_all([str(http.base_url) for _, http in replicas]))
        return trial.report(Path(folder, "refunds").read_text().splitlines(), time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--users", type=int, default=200)
    parser.add_argument("--store", help="an empty store")
    parser.add_argument("--keys", action="store_true")
    parser.add_argument("--away", type=float, default=180, help="seconds")
    args = parser.parse_args()
    with ExitStack() as stack:
        server = None if args.store else stack.enter_context(PostgresServer(shutil.which("pg_ctl"), fsync=True))
        rounds = ["SIGKILL", "SIGTERM", "outage"] if server else ["SIGKILL", "SIGTERM"]
        held = [hold_round(name, args, server) for name in rounds]
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
