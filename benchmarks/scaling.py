"""Temporal: the cost of a call, a 5,000-item map, two workers against one, and a worker's death.

    python benchmarks/scaling.py [cost] [map] [workers] [death]

It starts a dev server (`temporal` must be on the path), workers in their own processes, and a model on loopback.
It exits with 1 if a target is missed.
"""

import os
import shutil
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from microcrew import LLM, Agent, Crew, Loop, Map
from tests.model_server import ModelServer, Say
from tests.temporal.cluster import dev_server, histories, wait_until, worker_process

ROUNDS, ITEMS, SLOTS, LATENCY = 20, 5_000, 8, 1.0
MIN_RATIO, MAX_STALL = 1.7, 20


def make_crew(shape, url):
    crew = Crew(shape, llm=LLM("test-model", base_url=url), max_concurrency=64, verbose=False)
    with crew, Loop(max_rounds=ROUNDS) if shape == "chain" else Map(over="items"):
        Agent("Clerk", "", "Handle {item}.")
    return crew


@contextmanager
def cluster(engine, shape, reply, workers=1, slots=None):
    """A crew, its model and its workers. Each worker imports this file, and makes the same crew."""
    with ExitStack() as stack:
        server = stack.enter_context(ModelServer(reply))
        os.environ["TEMPORAL_TASK_QUEUE"] = os.urandom(4).hex()
        started = (worker_process(Path(__file__), engine, slots, SHAPE=shape, URL=server.url) for _ in range(workers))
        yield make_crew(shape, server.url), server, [stack.enter_context(worker) for worker in started]


def timed(crew, inputs, engine):
    began = time.perf_counter()
    result = crew.run(inputs, engine=engine)
    return time.perf_counter() - began, result


def cost(engine):
    with cluster(engine, "chain", "ok") as (crew, _, _):
        local = min(timed(crew, None, None)[0] for _ in range(3))
        seconds, result = min((timed(crew, None, engine) for _ in range(3)), key=lambda run: run[0])
    (history,) = histories(engine, result.run_id)
    print(
        f"cost: {ROUNDS} calls in a row take {seconds / ROUNDS * 1000:.0f} ms each, against "
        f"{local / ROUNDS * 1000:.1f} ms locally; each adds {len(history) / ROUNDS:.1f} events and "
        f"{sum(event.ByteSize() for event in history) / ROUNDS:,.0f} bytes of history"
    )
    return True


def large_map(engine):
    with cluster(engine, "map", lambda request: request.prompt) as (crew, server, _):
        seconds, result = timed(crew, {"items": list(range(ITEMS))}, engine)
        found = histories(engine, result.run_id)
    print(
        f"map: {ITEMS:,} items in {seconds:.0f} s ({ITEMS / seconds:.0f} a second), {len(server.requests):,} requests, "
        f"{len(found) - 1} child workflows, {max(map(len, found)):,} events in the longest history"
    )
    return result.output == [f"Handle {n}." for n in range(ITEMS)] and len(server.requests) == ITEMS


def two_workers(engine):
    items, rates = list(range(30 * SLOTS)), []
    for workers in (1, 2):
        with cluster(engine, "map", Say("ok", delay=LATENCY), workers, SLOTS) as (crew, _, _):
            rates.append(len(items) / timed(crew, {"items": items}, engine)[0])
    print(
        f"workers: {len(items)} calls of {LATENCY:g} s at {SLOTS} slots: one worker makes {rates[0]:.1f} a second, "
        f"two make {rates[1]:.1f}: {rates[1] / rates[0]:.2f}× (target {MIN_RATIO}×)"
    )
    return rates[1] / rates[0] >= MIN_RATIO


def death(engine):
    slow = Say("ok", delay=LATENCY)
    with cluster(engine, "map", slow, 2, SLOTS) as (crew, server, workers), ThreadPoolExecutor() as pool:
        run = pool.submit(crew.run, {"items": list(range(8 * SLOTS))}, engine=engine)
        wait_until(lambda: len(server.requests) >= 3 * SLOTS)
        time.sleep(LATENCY / 2)
        workers[0].kill()
        killed = time.perf_counter()
        run.result()
        stall = time.perf_counter() - killed
    repeated = sum(count - 1 for count in Counter(request.prompt for request in server.requests).values())
    print(
        f"death: the run ends {stall:.1f} s after kill -9 of one of two workers (target {MAX_STALL} s); "
        f"{repeated} calls are repeated, of {SLOTS} slots"
    )
    return stall <= MAX_STALL and repeated <= SLOTS


PARTS = {"cost": cost, "map": large_map, "workers": two_workers, "death": death}

if __name__ == "__main__":
    with dev_server(shutil.which("temporal") or sys.exit("Install Temporal's command line first.")) as address:
        sys.exit(not all([PARTS[name](address) for name in sys.argv[1:] or PARTS]))  # noqa: C419
else:
    crew = make_crew(os.environ["SHAPE"], os.environ["URL"])
