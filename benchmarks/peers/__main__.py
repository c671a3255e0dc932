"""microcrew beside its peers and two hand-written floors. The method is in this folder's README.md.

    python benchmarks/peers                      everything
    python benchmarks/peers --write              the same, and update that README and its chart
    python benchmarks/peers --ours chain tool    for tuning: the floors and microcrew, on two workloads

It needs Linux and uv. It exits with 1 if a run fails or does not do exactly the work.
"""

import argparse
import asyncio
import importlib.util
import json
import os
import platform
import re
import resource
import sys
import time
from pathlib import Path

import report
from environments import CONTESTANTS, HOME, OURS, ROOT, install, isolate
from measuring import measure

COMPARED = ["cold", "chain", "tool", "rounds", "fan", "uneven"]
ALONE = {"store": ["chain1k", "stored"], "growth": ["chain1k", "chain10k", "fan1k", "fan10k"], "runs": ["runs"]}
PARTS = [*COMPARED, *ALONE, "limit"]
LIMITED = ["microcrew-groq", "langgraph", "crewai"]
ONCE = ["chain10k", "fan10k", "runs", "limit"]  # long enough to be steady, too long to repeat
PAGE, LAST = ROOT / "benchmarks" / "peers" / "README.md", HOME / "last.json"
BEGIN, END = "<!-- figures: written by benchmarks/peers -->", "<!-- end of figures -->"


def parse():
    parser = argparse.ArgumentParser("peers", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="WORKLOAD", help=f"any of: {' '.join(PARTS)} (default: all)")
    add("--ours", action="store_const", dest="only", const=list(OURS), help="leave out the peers")
    add("--only", type=lambda names: names.split(","), metavar="A,B", help=f"any of: {','.join(CONTESTANTS)}")
    add("--repeats", type=int, default=3, help="how many runs a median is taken of (default: 3)")
    add("--seconds", type=int, default=20, help="the time limit for a peer's measured work (default: 20)")
    add("--size", type=int, default=0, help="this many agents or runs, for a quick check; headings keep their numbers")
    add("--profile", action="store_true", help="save a cProfile of each measured part, which slows it")
    add("--write", action="store_true", help="put the figures of a whole run in this folder's README.md, with a chart")
    add("--last", action="store_true", help="measure nothing, and take the figures of the last whole run")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := (set(options.parts) - set(PARTS)) | (set(options.only or ()) - set(CONTESTANTS)):
        parser.error(f"{', '.join(sorted(unknown))} is no workload or contestant. --help lists them.")
    if options.repeats < 1 or options.size < 0 or options.seconds <= 0:
        parser.error("--repeats, --size and --seconds take positive numbers.")
    options.whole = not (options.parts or options.only or options.size or options.profile)
    if options.write and not options.whole:
        parser.error("--write needs a whole run. Leave out the workloads, --ours, --only, --size and --profile.")
    if options.write and not importlib.util.find_spec("matplotlib"):
        parser.error("The chart needs matplotlib. Run: pip install matplotlib")
    if options.last and not LAST.exists():
        parser.error("There has been no whole run yet. Leave out --last.")
    options.parts, options.only = options.parts or PARTS, options.only or list(CONTESTANTS)
    if "limit" in options.parts and not all(map(importlib.util.find_spec, ("microcrew", "pytest"))):
        parser.error("The token bucket comes from the tests' server. Run: pip install -e . pytest")
    if "rounds" in options.parts and not importlib.util.find_spec("trustme"):
        parser.error("The certificate for `rounds` comes from trustme. Run: pip install trustme")
    if not cells(options):
        parser.error(f"Nothing to run: {', '.join(ALONE)} are for microcrew, and limit for {', '.join(LIMITED)}.")
    return options


def cells(options):
    """The (workload, contestant) pairs of one round."""
    pairs = [(part, name) for part in options.parts if part in COMPARED for name in options.only]
    pairs += [(workload, "microcrew") for part in options.parts for workload in ALONE.get(part, ())]
    pairs += [("limit", name) for name in LIMITED if "limit" in options.parts]
    return [(workload, name) for workload, name in dict.fromkeys(pairs) if name in options.only]


async def run_rounds(options):
    results = {}
    for repeat in range(options.repeats):
        for workload, name in cells(options):
            runs = results.setdefault(workload, {}).setdefault(name, [])
            if runs and ("outcome" in runs[-1] or workload in ONCE):
                continue
            seconds = options.seconds * (10 if name in OURS else 3 if workload == "limit" else 1)
            runs.append(run := await measure(name, workload, options.size, seconds, options.profile))
            said = run.get("outcome") or f"wall {run['wall']:.3f}  cpu {run['cpu']:.3f}  peak {run['peak']:.0f} MB"
            said += f"  process {run['process']:.2f}  server cpu {run['server_cpu']:.3f}  {run.get('why', '')}"
            print(f"{repeat + 1}/{options.repeats} {workload:<9}{name:<15}{said}", file=sys.stderr)
    return results


def conditions(options, seconds):
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{len(os.sched_getaffinity(0))} cores ({model[1] if model else platform.machine()})"
    network = "with only loopback" if options.isolated else "without network isolation"
    return (
        f"Measured on {time.strftime('%Y-%m-%d')}, on {machine} and Python {platform.python_version()}, {network}. "
        f"Medians of {options.repeats}. The run took {seconds / 60:.1f} minutes."
    ) + (f" Every size is {options.size}, whatever a heading says." if options.size else "")


def take_figures(options):
    if not options.isolated:
        for environment in dict.fromkeys(CONTESTANTS[name].environment for _, name in cells(options)):
            install(environment)
        isolate([sys.executable, *sys.argv, "--isolated"])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a fan holds a socket for each agent
    began = time.monotonic()
    results = asyncio.run(run_rounds(options))
    outcome = [conditions(options, time.monotonic() - began), results]
    if options.whole:
        LAST.write_text(json.dumps(outcome))
    return outcome


def write(text, results):
    from chart import draw

    before, _, rest = PAGE.read_text(encoding="utf-8").partition(BEGIN)
    _, end, after = rest.partition(END)
    if not end:
        sys.exit(f"{PAGE} lacks the lines {BEGIN} and {END}. Put them back, and run with --write --last.")
    draw(results, PAGE.parent / "performance.png")
    picture = "![The first table, as bars](performance.png)"
    PAGE.write_text(f"{before}{BEGIN}\n\n{picture}\n\n{text}\n\n{END}{after}", encoding="utf-8")


def main():
    options = parse()
    heading, results = json.loads(LAST.read_text()) if options.last else take_figures(options)
    print(text := f"{heading}\n\n{report.markdown(results)}")
    if any("why" in run for cell in results.values() for runs in cell.values() for run in runs):
        sys.exit("A run failed, as its line above says. Nothing is written to the manual.")
    if options.write:
        write(text, results)


if __name__ == "__main__":
    main()
