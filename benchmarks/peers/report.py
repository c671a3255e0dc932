"""The figures as Markdown, each ratio beside its target."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from environments import CONTESTANTS, PEERS

GROQ_TARGET, STORE_TARGET_MS, GROWTH_TARGET, FLAT_MB = 1.5, 1, 1.3, 1


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    value: Callable[[dict], float]
    over_floor: float  # the targets: at most this many times the floor,
    under_peer: float  # and at least this many times less than the best peer


ROWS = [
    Row("cold start, s", "cold", lambda run: run["process"], 1.6, 3),
    Row("chain, CPU ms per agent", "chain", lambda run: 1000 * run["cpu"] / run["agents"], 2, 3),
    Row("tool run, CPU ms", "tool", lambda run: 1000 * run["cpu"] / run["agents"], 2.5, 5),
    Row("fan 1,000, s", "fan", lambda run: run["wall"], 1.3, 3),
    Row("uneven, s", "uneven", lambda run: run["wall"], 1.02, 1),
    Row("peak memory at fan 1,000, MB", "fan", lambda run: run["peak"], 1.5, 1),
]


def median(results, workload, contestant, value):
    """A number; or the words for a run that has no figures; or None if it was not run."""
    runs = results.get(workload, {}).get(contestant)
    if not runs:
        return None
    return next((run["outcome"] for run in runs if "outcome" in run), None) or statistics.median(map(value, runs))


def column(results, row):
    return {name: median(results, row.workload, name, row.value) for name in CONTESTANTS}


def show(figure):
    if not isinstance(figure, float):
        return figure or ""
    return f"{figure:.{2 if figure < 10 else 1 if figure < 100 else 0}f}"


def measured(*figures):
    return all(isinstance(figure, float) for figure in figures)


def verdict(met):
    return "met" if met else "**missed**"


def table(head, lines):
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) if lines else ""


def figures_table(results):
    columns = {row.title: column(results, row) for row in ROWS if row.workload in results}
    lines = [[who.label, *(show(cells[name]) for cells in columns.values())] for name, who in CONTESTANTS.items()]
    return table(["", *columns], [line for line in lines if any(line[1:])])


def times(ratio, target):
    return f"{ratio:.{3 if abs(ratio - target) < 0.02 else 2}f}×"


def at_most(ours, base, target):
    if not measured(ours, base) or base <= 0:
        return ""
    return f"{times(ours / base, target)} (at most {target:g}×): {verdict(ours / base <= target)}"


def against_peers(cells, target):
    peers = {name: cells[name] for name in PEERS if measured(cells[name], cells["microcrew"])}
    if not peers:
        return ""
    best = min(peers, key=peers.get)
    ratio = peers[best] / cells["microcrew"]
    return f"{best}, {times(ratio, target)} (at least {target:g}×): {verdict(ratio >= target)}"


def ratios_table(results):
    lines = []
    for row in ROWS:
        cells = column(results, row)
        floor = at_most(cells["microcrew"], cells["floor"], row.over_floor)
        groq = at_most(cells["microcrew-groq"], cells["floor-groq"], GROQ_TARGET)
        lines.append([row.title.rpartition(", ")[0], floor, against_peers(cells, row.under_peer), groq])
    head = ["", "microcrew ÷ bare aiohttp", "best peer ÷ microcrew", "Groq route ÷ its floor"]
    return table(head, [line for line in lines if any(line[1:])])


def growth_table(results):
    def ours(workload, value):
        return median(results, workload, "microcrew", value)

    def time(run):
        return 1000 * run["wall"] / run["agents"]

    def memory(run):
        return 1024 * (run["peak"] - run["before"]) / run["agents"]

    lines = []
    if measured(plain := ours("chain1k", time), stored := ours("stored", time)):
        added = f"{stored - plain:+.2f} ms (under {STORE_TARGET_MS}): {verdict(stored - plain < STORE_TARGET_MS)}"
        lines.append(["ms per call, without and with the store", show(plain), show(stored), added])
    for shape in ("chain", "fan"):
        for unit, value in (("ms", time), ("KB", memory)):
            if measured(small := ours(f"{shape}1k", value), large := ours(f"{shape}10k", value)):
                title = f"{unit} per agent, {shape} of 1,000 and of 10,000"
                lines.append([title, show(small), show(large), at_most(large, small, GROWTH_TARGET)])
    early, late = (ours("runs", lambda run, when=when: run.get(when, 0)) for when in ("early", "late"))
    if measured(early, late):
        grown = f"{late - early:+.2f} MB (under {FLAT_MB}): {verdict(late - early < FLAT_MB)}"
        lines.append(["MB in use, after 1,000 and 10,000 runs", show(early), show(late), grown])
    return table(["microcrew", "first", "second", "change"], lines)


def limit_table(results):
    lines = []
    for name, (run, *_) in results.get("limit", {}).items():
        finished = f"no: {run['outcome']}" if "outcome" in run else "yes"
        cells = [""] * 4
        if "refusals" in run:
            least = "" if "outcome" in run else show(run["least"])
            cells = [f"{run['answered']} of {run['asked']}", str(run["refusals"]), show(run["took"]), least]
        lines.append([CONTESTANTS[name].label, finished, *cells])
    return table(["", "finished", "agents answered", "refusals", "seconds", "least possible"], lines)


def markdown(results):
    tables = {
        "Beside the peers": figures_table(results),
        "Against the targets": ratios_table(results),
        "Under a token limit": limit_table(results),
        "The store, and growth": growth_table(results),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in tables.items() if text)
