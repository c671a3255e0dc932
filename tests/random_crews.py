"""Random crews, and a world that notes all that they really do in it.

Every reply and result is a hash of all that led to it, so the least difference on the way shows in a run's output.
"""

import asyncio
import itertools
import random
import re
import time
import zlib
from collections import Counter

from microcrew import Agent, Crew, Human, Input, Loop, Map, ModelError, When, step, tool
from microcrew.testing import ScriptedLLM, call
from microcrew.toolkits import ask_user

INPUTS = {"user": "ada", "few": ["a", "b", "a"], "two": ["b", "b"], "mixed": ["a", "bad", "c"], "none": []}


def mix(*parts):
    return zlib.crc32(repr(parts).encode())


def is_even(output):
    return mix(output) % 2 == 0


class World:
    """The model, the tools and the person. `on_call(may_fail)` is told of each call that begins, and may raise."""

    def __init__(self, seed):
        self.finished = []
        self.allowed = Counter()  # by ticket, the approvals that were given and are not used up
        self.unapproved = []
        self.on_call = lambda may_fail: None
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
        ticket = int(re.search(r'"ticket": (\d+)', question.text)[1])
        if ticket % 4 == 0:
            return "No."
        self.allowed[ticket] += 1
        return True

    def _use_approval(self, ticket):
        self.allowed[ticket] -= 1
        if self.allowed[ticket] < 0 or ticket % 4 == 0:
            self.unapproved.append(ticket)

    def tools(self):
        def write(ticket: int):
            return self.blocking("write", ticket)

        async def fetch(ticket: int):
            return await self.waiting("fetch", ticket)

        def bounce(ticket: int):
            raise OSError(self.blocking("bounce", ticket))

        def orders(ticket: int, user: Input[str]):
            return self.blocking("orders", ticket, user)

        @tool(approve=True)
        def pay(ticket: int):
            self._use_approval(ticket)
            return self.blocking("pay", ticket)

        @tool(approve=True)
        async def mail(ticket: int):
            self._use_approval(ticket)
            return await self.waiting("mail", ticket)

        return [write, fetch, bounce, orders, pay, mail, ask_user]

    async def reply(self, request):
        dice = random.Random(mix(request.path, request.prompt))
        turn = sum(message.role == "assistant" for message in request.messages)
        try:
            # A failure under a tool or a tolerant map is handled there, and rightly changes the run's course.
            handled = any(str(name).startswith(("helper", "tolerant")) for name in request.path)
            text = await self.waiting("model", request.path, mix(request.prompt), may_fail=not handled)
        except OSError as error:
            raise ModelError(str(error)) from None
        if request.tools and turn < 2 and dice.random() < 0.7:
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
        groups = [self.map, self.map, self.tolerant_map, self.loop, self.loop, self.inner_crew]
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

        def blocking(*upstream, user):
            return world.blocking("step", name, repr(upstream), user, may_fail=may_fail)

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
