"""The graphs that every contestant runs. It is loaded in each measured process, so it imports almost nothing."""

import asyncio
from collections import namedtuple

MODEL, KEY, SYSTEM = "test-model", "test-key", "You are a careful worker."
NO_LIMIT = 10_000  # for whatever caps a contestant's connections, threads or steps
TERMS = {"a": 7_000_000, "b": 654_321}  # what the server asks the tool to add
ROUNDS = 30  # of the workload of that name, whose replies are streamed over TLS
tool_calls = []

Node = namedtuple("Node", "name task needs")
Workload = namedtuple("Workload", "graph runs tool", defaults=(1, None))


def add(a: int, b: int) -> int:
    """Add two numbers.

    Args:
        a: The first number.
        b: The second number.
    """
    tool_calls.append(a + b)
    return a + b


def read_page(page: int) -> str:
    """Read one page of the handbook.

    Args:
        page: The page's number.
    """
    tool_calls.append(page)
    return "".join(f"Rule {page}.{line}: a kettle is descaled once a month.\n" for line in range(60)) + "end-of-page"


def node(name, needs=(), ms=0):
    """The server reads the node's name and its reply's delay from the task, and answers `done-NAME`."""
    return Node(name, f"Carry out job-{name}-{ms} and report.", tuple(needs))


def chain(size):
    return [node(f"n{n}", [f"n{n - 1}"] if n else []) for n in range(size)]


def fan(size, ms):
    workers = [node(f"n{n}", ["first"], ms) for n in range(size)]
    return [node("first", [], ms), *workers, node("last", [worker.name for worker in workers], ms)]


def uneven():
    chains = {"a": (400, 100, 400, 100), "b": (100, 400, 100, 400)}
    links = [node(f"{c}{n}", [f"{c}{n - 1}"] if n else [], chains[c][n]) for n in range(4) for c in chains]
    return [*links, node("last", ["a3", "b3"], 100)]


# Each graph lists a node after those that it needs, and ends with its only final node.
WORKLOADS = {
    "cold": lambda size=1: Workload(chain(1)),
    "chain": lambda size=100: Workload(chain(size)),
    "tool": lambda size=100: Workload(chain(1), runs=size, tool=add),
    "rounds": lambda size=5: Workload(chain(1), runs=size, tool=read_page),
    "fan": lambda size=1_000: Workload(fan(size, 200)),
    "uneven": lambda size=9: Workload(uneven()),
    "limit": lambda size=60: Workload(fan(size, 0)),  # the token bucket sets the pace
    "stored": lambda size=1_000: Workload(chain(size)),
    "chain1k": lambda size=1_000: Workload(chain(size)),
    "chain10k": lambda size=10_000: Workload(chain(size)),
    "fan1k": lambda size=1_000: Workload(fan(size, 0)),
    "fan10k": lambda size=10_000: Workload(fan(size, 0)),
    "runs": lambda size=10_000: Workload(chain(1), runs=size),
}


def prompt(node, outputs):
    return "\n\n".join([*outputs, node.task])


def by_hand(graph, ask):
    """Runs a graph with one asyncio task a node, for those with no graph of their own. `ask(node, prompt)` is async."""

    async def run():
        async def visit(node):
            return await ask(node, prompt(node, [await tasks[name] for name in node.needs]))

        tasks = {node.name: asyncio.create_task(visit(node)) for node in graph}
        return await tasks[graph[-1].name]

    return run
