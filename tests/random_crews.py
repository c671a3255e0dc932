"""Random crews, and a world that notes all that they really do in it.

Every reply and result is a hash of all that led to it, so the least difference on the way shows in a run's output.
"""

import asyncio
import itertools
import math
import random
import time
import zlib
from collections import Counter
from datetime import date
from decimal import Decimal
from itertools import takewhile
from pathlib import Path

from pydantic import SecretStr

from microcrew import Agent, Crew, Human, Input, Loop, Map, ModelError, When, call_id, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user

INPUTS = {"user": "ada", "few": ["a", "b", "a"], "two": ["b", "b"], "mixed": ["a", "bad", "c"], "none": []}
INPUTS |= {"amount": Decimal("19.90"), "due": (date(2027, 1, 2), Path("bills"))}
ROWS = [{"name": "ada", "seats": 1, "note": None}, {"name": "bob", "seats": 2, "note": "late"}]
SECRET = "hunter2-"  # how every token begins


def rows_as_saved(dice):
    """The same table, as it may be after somebody has opened it: with a new column, floats and NaN."""
    new = {f"column {dice.randrange(3)}": dice.choice(["", "x", None])} if dice.random() < 0.5 else {}
    seats, empty = dice.choice([int, float]), dice.choice([None, "", math.nan])
    return [row | new | {"seats": seats(row["seats"]), "note": row["note"] or empty} for row in ROWS]


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


def _is_result(message):
    return message.role == "tool"


def is_even(output):
    return mix(output) % 2 == 0


class World:
    """The model, the tools and the person. `on_call(may_fail)` is told of each call that begins, and may raise."""

    def __init__(self, seed):
        self.finished = []
        self.allowed = Counter()  # the calls that a person has been shown and has allowed, and that are not made yet
        self.in_flight = []  # the calls that had just ended when the process was killed
        self.unapproved = []
        self.doubted = Counter()  # by ticket, how often a person has allowed a call that may have happened
        self.started = Counter()  # by ticket, how often an approved call has begun
        self.ids = {}  # what each `call_id` stood for
        self.in_sight = []  # all that was sent to the model, and every event
        self.on_call = lambda may_fail: None
        self.on_approved_call = lambda: None
        self._jitter = random.Random(seed)

    def pause(self):
        return self._jitter.choice([0, 0, 0.001, 0.003])

    def blocking(self, *what, may_fail=False):
        self.on_call(may_fail)
        time.sleep(self.pause())
        return self._finish(what)

    async def waiting(self, *what, may_fail=False):
        self.on_call(may_fail)
        await asyncio.sleep(self.pause())
        return self._finish(what)

    def _finish(self, what):
        self.finished.append(what)
        return f"{what[0]} {mix(what)}"

    def answer(self, question):
        if not question.approval:
            return "7"
        shown = question.arguments
        if shown["ticket"] % 4 == 0:
            return "No."
        changes = {"ticket": shown["ticket"] + 2} if shown["ticket"] % 4 == 1 else {}
        shown = shown | changes
        self.allowed[question.tool, shown["ticket"], shown.get("amount")] += 1
        self.doubted[shown["ticket"]] += question.in_doubt
        return question.edit(**changes) if changes else True

    def _use_approval(self, name, ticket, amount=None):
        self.started[ticket] += 1
        self.allowed[name, ticket, amount] -= 1
        if self.allowed[name, ticket, amount] < 0 or self.ids.setdefault(call_id(), ticket) != ticket:
            self.unapproved.append(ticket)
        self.on_approved_call()

    def tools(self):
        def write(ticket: int):
            return self.blocking("write", ticket)

        async def fetch(ticket: int):
            return await self.waiting("fetch", ticket)

        def bounce(ticket: int):
            raise OSError(self.blocking("bounce", ticket))

        def orders(ticket: int, user: Input[str]):
            return self.blocking("orders", ticket, user)

        def sign_in(ticket: int, token: Input[str], key: Input[SecretStr], line: Input[object]):
            assert token.startswith(SECRET) and key.get_secret_value().startswith(SECRET)
            raise OSError(f"{self.blocking('sign_in', ticket)} {token} {key.get_secret_value()}")

        @tool(timeout=0.002)
        async def stall(ticket: int):
            await asyncio.Event().wait()

        @tool(approve=True, timeout=0.002)
        async def transfer(ticket: int):
            self._use_approval("transfer", ticket)
            await asyncio.Event().wait()

        @tool(approve=lambda ticket: ticket % 5 != 0)
        def pay(ticket: int, amount: Input[Decimal]):
            if ticket % 5 != 0:
                self._use_approval("pay", ticket, str(amount))
            return self.blocking("pay", ticket)

        @tool(approve=True)
        async def mail(ticket: int):
            self._use_approval("mail", ticket)
            return await self.waiting("mail", ticket)

        return [write, fetch, bounce, orders, sign_in, stall, transfer, pay, mail, ask_user]

    async def reply(self, request):
        self.in_sight.append(request.prompt)
        dice = random.Random(mix(request.path, request.prompt))
        turn = sum(message.role == "assistant" for message in request.messages)
        try:
            # A failure under a tool or a tolerant map is handled there, and rightly changes the run's course.
            handled = any(str(name).startswith(("helper", "tolerant")) for name in request.path)
            text = await self.waiting("model", request.path, mix(request.prompt), may_fail=not handled)
        except OSError as error:
            raise ModelError(str(error)) from None
        if request.tools and turn < 2 and dice.random() < 0.7:
            if request.messages[-1].content.endswith("may have taken effect."):  # it timed out, so it is tried again
                timed_out = request.messages[-1 - sum(1 for _ in takewhile(_is_result, request.messages[::-1]))]
                return call(timed_out.tool_calls[-1].name, **timed_out.tool_calls[-1].arguments)
            calls = [self._call(dice.choice(request.tools), dice) for _ in range(dice.randint(1, 2))]
            return tuple(calls + calls[: dice.choice([0, 0, 1])])  # sometimes the very same call twice
        if request.agent.startswith("lister"):
            return [dice.choice("xy") for _ in range(dice.randint(0, 3))]
        if request.agent.startswith("checked") and turn == 0:
            return f"draft of {text}"
        return text

    @staticmethod
    def _call(offered, dice):
        (parameter,) = offered.parameters["properties"]
        ticket = dice.randrange(10**9)
        return call(offered.name, **{parameter: ticket if parameter == "ticket" else f"About {ticket}?"})


class Builder:
    """Builds the same crew whenever it is given the same seed."""

    def __init__(self, seed, world):
        self.dice, self.world, self.numbers = random.Random(seed), world, itertools.count(1)
        self.may_fail = True

    def crew(self):
        concurrency = self.dice.choice([1, 2, 32, 32])
        with Crew(llm=ScriptedLLM(self.world.reply), max_concurrency=concurrency, verbose=False) as crew:
            self.members(depth=0, count=self.dice.randint(2, 4))
        return crew

    def name(self, kind):
        return f"{kind} {next(self.numbers)}"

    def members(self, depth, count):
        leaves = [self.agent, self.agent, self.agent, self.checked, self.step, self.step, self.human]
        groups = [self.map, self.map, self.tolerant_map, self.table, self.loop, self.loop, self.inner_crew]
        nodes = []
        for _ in range(count):
            node = self.dice.choice(leaves + groups if depth < 2 else leaves)(depth)
            for earlier in self.dice.sample(nodes, min(len(nodes), self.dice.randint(0, 2))):
                if self.dice.random() < 0.2:
                    earlier >> When(is_even) >> node
                else:
                    earlier >> node
            nodes.append(node)

    def agent(self, depth, kind="agent", **settings):
        tools = self.dice.sample(self.world.tools(), self.dice.randint(0, 3))
        if depth < 2 and self.dice.random() < 0.2:
            tools.append(self.agent(2, "helper"))
        return Agent(self.name(kind), "", "Work.", tools=tools, **settings)

    def checked(self, depth):
        world, may_fail = self.world, self.may_fail

        def check(output):
            world.blocking("check", output, may_fail=may_fail)
            return "That is a draft." if output.startswith("draft") else None

        return self.agent(depth, "checked", check=check)

    def human(self, depth):
        return Human(self.name("human"), "How many?", output=self.dice.choice([None, int]))

    def step(self, depth):
        world, name, may_fail = self.world, self.name("step"), self.may_fail

        def blocking(*upstream, user, amount, due, few, line):
            given = repr([upstream, user, amount, due, few])
            few.append("changed")
            for output in upstream:
                if isinstance(output, list | dict):
                    output.clear()
            return world.blocking("step", name, given, may_fail=may_fail)

        async def waiting(*upstream):
            return await world.waiting("step", name, repr(upstream), may_fail=may_fail)

        return step(self.dice.choice([blocking, waiting]), name=name)

    def fill(self, group, depth):
        with group:
            self.members(depth + 1, self.dice.randint(1, 2))
        return group

    def loop(self, depth):
        return self.fill(Loop(self.dice.choice([None, is_even]), max_rounds=2, name=self.name("loop")), depth)

    def inner_crew(self, depth):
        return self.fill(Crew(self.name("crew")), depth)

    def map(self, depth):
        if self.dice.random() < 0.7:
            return self.fill(Map(self.dice.choice(["few", "few", "two", "two", "none"]), self.name("map")), depth)
        with Crew(self.name("crew")) as crew:
            self.agent(2, "lister", output=list[str]) >> self.fill(Map(name=self.name("map")), depth)
        return crew

    def table(self, depth):
        world, name, may_fail = self.world, self.name("step"), self.may_fail

        def greet(row):
            row["name"] = row["name"].title()
            return world.blocking("step", name, row["name"], int(row["seats"]), may_fail=may_fail)

        with Map("rows", self.name("map")) as each:
            step(greet, name=name) >> self.agent(2)
        return each

    def tolerant_map(self, depth):
        def refuse_bad(item):
            if item == "bad":
                raise ValueError("This item is bad.")
            return item

        may_fail, self.may_fail = self.may_fail, False
        with Map("mixed", self.name("tolerant map"), tolerate=1) as each:
            step(refuse_bad, name=self.name("step")) >> self.dice.choice([self.agent, self.step, self.human])(2)
        self.may_fail = may_fail
        return each
