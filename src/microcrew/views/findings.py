"""What a report says first: what went wrong and where, and which nodes took the time and the money."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf

from microcrew.records.calls import address
from microcrew.records.usage import Usage
from microcrew.views.progress import Address
from microcrew.views.timeline import Row, Span

FATAL, NODE, TOOL = range(3)  # what failed: the run, or only a node or a tool call


@dataclass
class Finding:
    """One error, and each row in which it came."""

    title: str
    text: str
    level: int  # FATAL, NODE or TOOL
    rows: list[Row] = field(default_factory=list)

    @property
    def fatal(self) -> bool:
        return self.level == FATAL


@dataclass
class Share:
    """One node's sums over all its rounds and items. Its time leaves out that of the nodes inside it."""

    name: str
    slowest: Row
    runs: int = 0
    working: float = 0.0
    limited: float = 0.0  # waiting for a rate limit or a retry
    asking: float = 0.0  # waiting for a person
    usage: Usage = field(default_factory=Usage)

    @property
    def seconds(self) -> float:
        return self.working + self.limited + self.asking


def findings_of(rows: list[Row]) -> list[Finding]:
    """The gravest come first, and of those the commonest."""
    found: dict[tuple[str, str, int], Finding] = {}

    def note(row: Row, title: str, text: str, level: int) -> None:
        found.setdefault((title, text, level), Finding(title, text, level)).rows.append(row)

    for row in rows:
        name = row.path[-1]
        if row.end and row.status == "failed" and not _only_passes_on(row):
            fatal = all(outer.status == "failed" for outer in row.lineage)
            note(row, f"{name} failed", row.end.error, FATAL if fatal else NODE)
        for call in row.failed_tools:
            note(row, f"{name}'s call of {call.name} failed", call.result, TOOL)
    return sorted(found.values(), key=lambda finding: (finding.level, -len(finding.rows)))


def explains(findings: list[Finding], error: str) -> bool:
    """Whether a run's error is no more than its nodes' errors. That of a budget or a store is its own."""
    return not error or any(finding.fatal and finding.text[:80] in error for finding in findings)


def by_money(shares: list[Share]) -> list[Share]:
    """The dearest first. Those with no price go by their tokens."""
    paying = [share for share in shares if share.usage.requests]
    return sorted(paying, key=lambda share: (share.usage.cost or 0, share.usage.total_tokens or 0), reverse=True)


def shares_of(rows: list[Row], groups: set[Address]) -> list[Share]:
    by_node: dict[Address, list[Row]] = defaultdict(list)
    for row in rows:
        if row.spans and address(row.path) not in groups:
            by_node[address(row.path)].append(row)
    return [_share(" / ".join(place), own) for place, own in by_node.items()]


def _only_passes_on(row: Row) -> bool:
    """A group fails when a member does. An agent outlives the nodes that it calls, so its error is its own."""
    return any(child.status == "failed" and child.unit != "call" for child in row.children)


def _share(name: str, rows: list[Row]) -> Share:
    share = Share(name, max(rows, key=lambda row: _covered(row.spans[:1])), len(rows))
    for row in rows:
        inside = [child.spans[0] for child in row.children if child.spans]
        waits = [span for span in row.spans if span.kind in ("wait", "person")]
        asking = _covered(span for span in waits if span.kind == "person")
        share.asking += asking
        share.limited += _covered(waits) - asking
        share.working += max(0.0, _covered(row.spans[:1]) - _covered(waits + inside))
        share.usage += row.usage
    return share


def _covered(spans: Iterable[Span]) -> float:
    """The time in which any of them lasted."""
    seconds, reached = 0.0, -inf
    for span in sorted(spans, key=lambda span: span.start):
        seconds += max(0.0, span.end - max(span.start, reached))
        reached = max(reached, span.end)
    return seconds
