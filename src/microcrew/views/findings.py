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


@dataclass
class Finding:
    """One error, and each row in which it came."""

    title: str
    text: str
    kind: str  # "failed" if the run failed by it, "wait" if the run went on
    rows: list[Row] = field(default_factory=list)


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
    """The errors that failed the run come first, and then the commonest."""
    found: dict[tuple[str, str, str], Finding] = {}

    def note(row: Row, title: str, text: str, kind: str) -> None:
        found.setdefault((title, text, kind), Finding(title, text, kind)).rows.append(row)

    for row in rows:
        name = row.path[-1]
        if row.end and row.status == "failed" and not _only_passes_on(row):
            fatal = all(outer.status == "failed" for outer in row.lineage)
            note(row, f"{name} failed", row.end.error, "failed" if fatal else "wait")
        for call in row.failed_tools:
            note(row, f"{name}'s call of {call.name} failed", call.result, "wait")
    return sorted(found.values(), key=lambda finding: (finding.kind != "failed", -len(finding.rows)))


def explains(findings: list[Finding], error: str) -> bool:
    """Whether a run's error is no more than its nodes' errors. That of a budget or a store is its own."""
    return not error or any(finding.kind == "failed" and finding.text[:80] in error for finding in findings)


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
