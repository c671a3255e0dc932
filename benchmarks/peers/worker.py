"""One measurement, in the contestant's own environment: worker.py CONTESTANT WORKLOAD URL SIZE SECONDS [PROFILE]

A contestant's module has `connect(url, workload)`, an async generator that makes the model client and yields
`build(graph, tools)`. That returns an async function, which runs the graph and gives its last node's output.
"""

import asyncio
import gc
import importlib
import json
import os
import signal
import sys
import time
from contextlib import asynccontextmanager

from workloads import WORKLOADS, node, tool_calls


def megabytes(field):
    # Not `ru_maxrss`, which starts at the parent process's size.
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) / 1024 for line in status if line.startswith(field))


async def measure(build, graph, runs, tools):
    figures, right = {"before": megabytes("VmRSS")}, 0
    wall, cpu = time.perf_counter(), time.process_time()
    run = build(graph, tools)
    for count in range(1, runs + 1):
        right += await run() == f"done-{graph[-1].name}"
        if runs >= 1_000 and count in (runs // 10, runs):
            gc.collect()
            figures["late" if count == runs else "early"] = megabytes("VmRSS")
    figures |= {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu, "peak": megabytes("VmHWM")}
    return figures | {"right": right, "tool_calls": len(tool_calls), "agents": len(graph) * runs}


async def main(contestant, name, url, size, seconds, profile=None):
    graph, runs, tool = WORKLOADS[name](int(size)) if int(size) else WORKLOADS[name]()
    tools = [tool] if tool else []
    connect = importlib.import_module(f"contestants.{contestant}").connect
    async with asynccontextmanager(connect)(url, name) as build:
        if name not in ("cold", "limit"):
            await build([node("warm")], tools)()
            tool_calls.clear()
            gc.collect()  # or one contestant pays for collecting its imports, by chance, and another does not
        signal.alarm(int(seconds))  # which ends the process
        if profile:
            import cProfile

            with cProfile.Profile() as profiler:
                figures = await measure(build, graph, runs, tools)
            profiler.dump_stats(profile)
        else:
            figures = await measure(build, graph, runs, tools)
        with open("figures.json", "w") as file:
            json.dump(figures, file)
        if name != "cold":
            os._exit(0)  # tidying up takes some peers a second, and is measured in the cold start alone


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
