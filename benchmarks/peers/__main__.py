"""microcrew beside its peers and two hand-written floors. The method is in docs/performance.md.

    python benchmarks/peers                      everything
    python benchmarks/peers --write              the same, and update docs/performance.md and its chart
    python benchmarks/peers --ours chain tool    for tuning: the floors and microcrew, on two workloads

It needs Linux and uv. It exits with 1 if a run fails or does not do exactly the work.
"""

import argparse
import asyncio
import resource
import sys

import report
from environments import CONTESTANTS, OURS, install, isolate
from measuring import measure

COMPARED = ["cold", "chain", "tool", "fan", "uneven"]
ALONE = {"store": ["chain1k", "stored"], "growth": ["chain1k", "chain10k", "fan1k", "fan10k"], "runs": ["runs"]}
PARTS = [*COMPARED, *ALONE]


def parse():
    parser = argparse.ArgumentParser("peers", description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("parts", nargs="*", metavar="WORKLOAD", help=f"any of: {' '.join(PARTS)} (default: all)")
    add("--ours", action="store_const", dest="only", const=list(OURS), help="leave out the peers")
    add("--only", type=lambda names: names.split(","), metavar="A,B", help=f"any of: {','.join(CONTESTANTS)}")
    add("--repeats", type=int, default=3, help="how many runs a median is taken of (default: 3)")
    add("--seconds", type=float, default=30, help="the time limit for a peer's process (default: 30)")
    add("--size", type=int, default=0, help="this many agents or runs, for a quick check; headings keep their numbers")
    add("--profile", action="store_true", help="save a cProfile of each measured part, which slows it")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_intermixed_args()
    if unknown := (set(options.parts) - set(PARTS)) | (set(options.only or ()) - set(CONTESTANTS)):
        parser.error(f"{', '.join(sorted(unknown))} is no workload or contestant. --help lists them.")
    if options.repeats < 1 or options.size < 0 or options.seconds <= 0:
        parser.error("--repeats, --size and --seconds take positive numbers.")
    options.parts, options.only = options.parts or PARTS, options.only or list(CONTESTANTS)
    return options


def cells(options):
    """The (workload, contestant) pairs of one round."""
    pairs = [(part, name) for part in options.parts if part in COMPARED for name in options.only]
    pairs += [(workload, "microcrew") for part in options.parts for workload in ALONE.get(part, ())]
    return [(workload, name) for workload, name in dict.fromkeys(pairs) if name in options.only]


async def run_rounds(options):
    results = {}
    for repeat in range(options.repeats):
        for workload, name in cells(options):
            runs = results.setdefault(workload, {}).setdefault(name, [])
            if runs and ("outcome" in runs[-1] or workload == "runs"):
                continue
            seconds = options.seconds * (10 if name in OURS else 1)
            runs.append(run := await measure(name, workload, options.size, seconds, options.profile))
            said = run.get("outcome") or f"wall {run['wall']:.3f}  cpu {run['cpu']:.3f}  peak {run['peak']:.0f} MB"
            said += f"  process {run['process']:.2f}  server cpu {run['server_cpu']:.3f}  {run.get('why', '')}"
            print(f"{repeat + 1}/{options.repeats} {workload:<9}{name:<15}{said}", file=sys.stderr)
    return results


def main():
    options = parse()
    if not options.isolated:
        for environment in dict.fromkeys(CONTESTANTS[name].environment for _, name in cells(options)):
            install(environment)
        isolate([sys.executable, *sys.argv, "--isolated"])
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))  # a fan holds a socket for each agent
    results = asyncio.run(run_rounds(options))
    print(report.markdown(results))
    return any("why" in run for cell in results.values() for runs in cell.values() for run in runs)


if __name__ == "__main__":
    sys.exit(main())
