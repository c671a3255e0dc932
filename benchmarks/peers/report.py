"""The figures as Markdown: what was measured, and its ratios."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from environments import CONTESTANTS, PEERS


@dataclass(frozen=True)
class Row:
    title: str
    workload: str
    value: Callable[[dict], float]


def cpu_ms(run):
    return 1000 * run["cpu"] / run["agents"]


ROWS = [
    Row("cold start, s", "cold", lambda run: run["process"]),
    Row("chain, CPU ms per agent", "chain", cpu_ms),
    Row("tool run, CPU ms", "tool", cpu_ms),
    Row("30 streamed rounds, CPU ms", "rounds", cpu_ms),
    Row("fan 1,000, s", "fan", lambda run: run["wall"]),
    Row("uneven, s", "uneven", lambda run: run["wall"]),
    Row("peak memory at fan 1,000, MB", "fan", lambda run: run["peak"]),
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


def table(head, lines):
    rows = [head, ["---"] * len(head), *lines]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in rows) if lines else ""


def figures_table(results):
    columns = {row.title: column(results, row) for row in ROWS if row.workload in results}
    lines = [[who.label, *(show(cells[name]) for cells in columns.values())] for name, who in CONTESTANTS.items()]
    return table(["", *columns], [line for line in lines if any(line[1:])])


def ratio(one, other):
    return f"{one / other:.2f}×" if measured(one, other) and other > 0 else ""


def ratios_table(results):
    lines = []
    for row in ROWS:
        cells = column(results, row)
        ours, groq = cells["microcrew"], cells["microcrew-groq"]
        best = min((name for name in PEERS if measured(cells[name])), key=cells.get, default="")
        floors = [ratio(ours, cells["floor"]), ratio(groq, cells["floor-groq"])]
        peers = [best, ratio(cells.get(best), ours), ratio(cells.get(best), groq)]
        lines.append([row.title.rpartition(", ")[0], *floors, *peers])
    head = [
        "",
        "microcrew ÷ bare aiohttp",
        "Groq route ÷ its floor",
        "best peer",
        "that ÷ microcrew",
        "that ÷ Groq route",
    ]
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
        added = f"{stored - plain:+.2f} ms"
        lines.append(["ms per call, without and with the store", show(plain), show(stored), added])
    for shape in ("chain", "fan"):
        for unit, value in (("ms", time), ("KB", memory)):
            if measured(small := ours(f"{shape}1k", value), large := ours(f"{shape}10k", value)):
                title = f"{unit} per agent, {shape} of 1,000 and of 10,000"
                lines.append([title, show(small), show(large), ratio(large, small)])
    early, late = (ours("runs", lambda run, when=when: run.get(when, 0)) for when in ("early", "late"))
    if measured(early, late):
        grown = f"{late - early:+.2f} MB"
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
        "As ratios": ratios_table(results),
        "Under a token limit": limit_table(results),
        "The store, and growth": growth_table(results),
    }
    return "\n\n".join(f"### {title}\n\n{text}" for title, text in tables.items() if text)
