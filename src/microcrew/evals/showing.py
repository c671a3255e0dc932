"""An evaluation's cases as people read them: failures first, and which labels were confused."""

from __future__ import annotations

from collections import Counter
from typing import Any, NamedTuple

from microcrew.evals.cases import Case, Comparison, Sample
from microcrew.evals.scores import read_as
from microcrew.records.errors import ConfigError
from microcrew.views.values import item_name, readable
from microcrew.views.words import columns, count, one_line

MAX_LINES = 10  # of the table in a terminal
MAX_LABELS, MAX_LABEL_LENGTH = 20, 40
ORDER = ("broken", "failed", "missed", "fixed", "passed")


class Line(NamedTuple):
    number: int
    case: Case
    outcome: str  # one of ORDER

    @property
    def inputs(self) -> str:
        return item_name(self.case.inputs)

    @property
    def expected(self) -> str:
        return "" if self.case.expected is None else readable(self.case.expected)[0]

    @property
    def came(self) -> str:
        return self.case.error or readable(self.case.result.output)[0]


def lines_of(cases: list[Case], comparison: Comparison | None) -> list[Line]:
    outcomes = {case: _outcome(case) for case in cases}
    if comparison:
        outcomes |= dict.fromkeys(comparison.fixed, "fixed") | dict.fromkeys(comparison.broken, "broken")
    lines = [Line(number, case, outcomes[case]) for number, case in enumerate(cases, 1)]
    return sorted(lines, key=lambda line: (ORDER.index(line.outcome), line.case.score))


def _outcome(case: Case) -> str:
    if case.error:
        return "failed"
    return "passed" if min(case.scores.values()) == 1 else "missed"


def text_table(lines: list[Line]) -> list[str]:
    telling = [line for line in lines if line.outcome != "passed"]
    if not telling:
        return []
    rows = [("CASE", "", "SCORE", "INPUTS", "EXPECTED", "CAME")]
    for line in telling[:MAX_LINES]:
        texts = (
            one_line(line.inputs, 36),
            one_line(line.expected, 20),
            one_line(line.came, 120 if line.case.error else 36),
        )
        rows.append((str(line.number), line.outcome, f"{line.case.score:.0%}", *texts))
    table = ["", *columns(rows)]
    if len(telling) > MAX_LINES:
        table.append(f"and {count(len(telling) - MAX_LINES, 'more case')}")
    return table


def confusion(cases: list[Case]) -> Counter[tuple[str, str]]:
    """How often each label came where each was expected. Empty unless the outputs are a few short labels."""
    done = [(case, sample) for case in cases for sample in case.samples if sample.result.status == "done"]
    pairs = Counter(_labels(case, sample) for case, sample in done if case.expected is not None)
    labels = {label for pair in pairs for label in pair}
    repeated = len({expected for expected, _ in pairs}) < len(cases)
    if repeated and len(labels) <= MAX_LABELS and all(len(label) <= MAX_LABEL_LENGTH for label in labels):
        return pairs
    return Counter()


def _labels(case: Case, sample: Sample) -> tuple[str, str]:
    output = sample.result.output
    try:
        expected = read_as(output, case.expected)
    except ConfigError:
        expected = case.expected
    return readable(expected)[0].strip(), readable(output)[0].strip()


def page_helpers() -> dict[str, Any]:
    """What the page needs to show each case's run."""
    from microcrew.records.calls import label
    from microcrew.views.progress import Progress
    from microcrew.views.repeats import Seen
    from microcrew.views.timeline import rows_of
    from microcrew.views.transcript import transcript, value_block

    def nodes_of(sample: Sample) -> list[Any]:
        rows = rows_of(sample.trace.events, Progress(sample.trace.events))
        return [row for row in rows if row.own and not row.children]

    return {"nodes_of": nodes_of, "label": label, "seen": Seen(), "transcript": transcript, "value_block": value_block}
