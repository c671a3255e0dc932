"""A large table with a store: its peak memory, how its CPU time grows, and what resuming it costs.

    python benchmarks/large_map.py [ROWS] [--map]

With `--map` the rows go through a `Map` in the crew, and not through `each`.
Each run is a process of its own, on a loopback model that answers at once. It exits with 1 if a target is missed.
"""

import asyncio
import json
import re
import sys
import tempfile
import time
from contextlib import nullcontext
from pathlib import Path

MAX_MB, MAX_GROWTH, MAX_RESUME = 300, 1.3, 0.1
IS_MAP = "--map" in sys.argv
if IS_MAP:
    sys.argv.remove("--map")
    MAX_RESUME = 0.5


def verdict(number):
    return f"Warm: they ask for {number} kettles, so call them this week."


def run_rows(url, store, count, edits):
    from microcrew import LLM, Agent, Crew, Map

    rows = [{"name": f"Customer {number}", "note": f"Wants a quote for {number} kettles."} for number in range(count)]
    for row in rows[:: count // edits] if edits else ():
        row["note"] += " Urgent."
    with Crew(llm=LLM("test-model", base_url=url), store=store, verbose=False) as crew:
        with Map(over="rows") if IS_MAP else nullcontext():
            Agent("Scorer", "You score leads.", "Score {item.name}: {item.note}")
    began = time.process_time()
    result = crew.run({"rows": rows}, run_id="leads") if IS_MAP else crew.each(rows)
    seconds = time.process_time() - began
    outputs = result.output if IS_MAP else [row["output"] for row in result.rows]
    assert outputs == [verdict(number) for number in range(count)]
    peak = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
    print(json.dumps({"cpu": seconds, "mb": int(peak.split()[1]) / 1024, "requests": result.usage.requests}))


async def measure(url, store, count, edits=0):
    arguments = [url, store, str(count), str(edits), *["--map"] * IS_MAP]
    process = await asyncio.create_subprocess_exec(sys.executable, __file__, *arguments, stdout=asyncio.subprocess.PIPE)
    figures = json.loads((await process.communicate())[0])
    print(
        f"{count:>7,} items: {figures['requests']:>7,} requests, {figures['cpu']:.1f} s of CPU, {figures['mb']:.0f} MB"
    )
    return figures


async def main(count):
    sys.path.insert(0, str(Path(__file__).with_name("peers")))
    from server import completion, response, serve

    class Instant:
        def reply(self, body):
            number = int(re.search(rb"Customer (\d+)", body)[1])
            return 0, response(200, completion(verdict(number), usage=(200 + number % 97, 20 + number % 89)), {})

    server = await serve(Instant())
    url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1"
    with tempfile.TemporaryDirectory() as folder:
        small = await measure(url, f"{folder}/small.db", count // 10)
        large = await measure(url, f"{folder}/large.db", count)
        resumed = await measure(url, f"{folder}/large.db", count)
        edited = await measure(url, f"{folder}/large.db", count, edits=10)
    peak = max(large["mb"], resumed["mb"], edited["mb"])
    growth = large["cpu"] / small["cpu"] / 10
    share = resumed["cpu"] / large["cpu"]
    print(f"peak memory: {peak:.0f} MB (target {MAX_MB})")
    print(f"CPU for an item, at ten times the items: {growth:.2f}× (target {MAX_GROWTH}×)")
    print(f"resuming: {share:.2f} of the CPU of running (target {MAX_RESUME})")
    pays_for_edits_alone = (resumed["requests"], edited["requests"]) == (0, 10)
    return peak < MAX_MB and growth <= MAX_GROWTH and share <= MAX_RESUME and pays_for_edits_alone


if __name__ == "__main__":
    if len(sys.argv) == 5:
        run_rows(*sys.argv[1:3], *map(int, sys.argv[3:]))
    else:
        sys.exit(not asyncio.run(main(int(sys.argv[1]) if sys.argv[1:] else 100_000)))
