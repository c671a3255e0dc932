"""A whole run as one HTML page. It has no script and loads nothing, and its policy forbids both."""

from __future__ import annotations

import os
import pathlib
import time
from collections import defaultdict

from markupsafe import Markup

from microcrew.records import events
from microcrew.records.calls import Path, address, label
from microcrew.records.errors import ConfigError
from microcrew.runtime.trace import Trace
from microcrew.views import pages
from microcrew.views.findings import by_money, explains, findings_of, shares_of
from microcrew.views.plot import LARGE, measure, outline, picture_of
from microcrew.views.progress import Progress, walk
from microcrew.views.repeats import Seen
from microcrew.views.timeline import Row, in_trouble, rows_of
from microcrew.views.transcript import transcript, value_block
from microcrew.views.words import totals

MAX_WEIGHT = 8000  # of a graph that is drawn; the layout of a heavier one can take minutes
MAX_ROWS = 1000  # of rounds, items and calls
MAX_TROUBLED = 300  # rows that are kept for a failure or a question
MAX_FINDINGS, MAX_PLACES = 5, 3  # errors at the top, and links for each


def write_report(trace: Trace, path: str | os.PathLike[str]) -> pathlib.Path:
    """The trace may come from a store, and may break off where its process was killed."""
    progress = Progress(trace.events)
    rows = rows_of(trace.events, progress)
    findings = findings_of(rows)
    shares = shares_of(rows, {place for place, node in walk(progress.graph) if node.members})
    linked = [row for finding in findings[:MAX_FINDINGS] for row in finding.rows[:MAX_PLACES]]
    kept = _rows_to_keep(rows, linked + [share.slowest for share in shares])
    start = next((event for event in trace.events if isinstance(event, events.RunStarted)), None)
    began = start.time if start else 0.0
    page = pages.render(
        "report.html",
        name=progress.graph.name,
        start=start,
        end=progress.end,
        totals=totals(progress.end) if progress.end else "",
        when=time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(began)),
        seconds=max((event.time - began for event in trace.events), default=0.0) or 1e-3,
        findings=findings[:MAX_FINDINGS],
        other_errors=len(findings[MAX_FINDINGS:]),
        max_places=MAX_PLACES,
        asked={event.question.id: row for row in kept for event in row.own if isinstance(event, events.Asked)},
        unexplained=progress.end and not explains(findings, progress.end.error),
        by_time=sorted(shares, key=lambda share: -share.seconds),
        by_money=by_money(shares),
        graph=_graph(progress, kept),
        outline=outline(progress.graph, progress),
        rows=[row for row in rows if not row.parent],
        kept=kept,
        seen=Seen(),
        in_trouble=in_trouble,
        label=label,
        transcript=transcript,
        value_block=value_block,
    )
    return pages.write(page, path)


def _rows_to_keep(rows: list[Row], linked: list[Row]) -> set[Row]:
    """Rounds, items and calls are kept whole: those linked to, those in trouble, the last, and then the first."""
    units: dict[Path, list[Row]] = defaultdict(list)
    for row in rows:
        units[_unit_of(row)].append(row)
    kept = set(units[()])
    limit = len(kept) + MAX_ROWS

    def keep(row: Row) -> None:
        for outer in row.lineage:
            if outer not in kept:
                kept.update(units[_unit_of(outer)])

    for row in linked:
        keep(row)
    troubled = in_trouble(rows)
    for row in (*troubled[:MAX_TROUBLED], *rows[-10:], *sorted(rows, key=lambda row: _unit_of(row)[-1:])):
        if len(kept) >= limit:
            break
        keep(row)
    return kept


def _unit_of(row: Row) -> Path:
    """The innermost round, item or call that a row is in."""
    numbered = [length for length, part in enumerate(row.path, 1) if isinstance(part, int)]
    return row.path[: max(numbered, default=0)]


def _graph(progress: Progress, rows: set[Row]) -> str:
    """The picture as markup, or as plain text why there is none."""
    _, weight = measure(progress.graph)
    if weight > MAX_WEIGHT:
        return "This graph is too large to draw."
    best_last = sorted(rows, key=lambda row: (row.troubled, -row.number))
    links = {address(row.path): f"#n{row.number}" for row in best_last}
    try:
        svg = picture_of(progress.graph, progress, links).pipe(format="svg", encoding="utf-8")
    except ConfigError as error:
        return str(error)
    _, found, rest = svg.partition("<svg")
    if not found:
        return "Graphviz's dot gave no picture."
    return Markup('<svg class="large"' if weight > LARGE else "<svg") + Markup(rest)
