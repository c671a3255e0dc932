"""`Evaluation`: how a crew did on its cases."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from microcrew._messages import Usage
from microcrew.errors import ConfigError
from microcrew.evals.cases import Case, Comparison, Sample, ScoresByCase, interval
from microcrew.evals.scores import read_as
from microcrew.result import Result
from microcrew.views import pages
from microcrew.views.words import (
    columns,
    count,
    dotted,
    duration,
    harmless,
    item_name,
    one_line,
    readable,
    saving,
    spent,
)


class Evaluation:
    """`usage` is what was spent now, and `saved` what the replayed calls cost when they were made.

    `error` says why it stopped early, such as a spent budget. `result` is the one run of all the cases.
    """

    def __init__(self, name: str, cases: list[Case], result: Result, earlier: ScoresByCase) -> None:
        self.name, self.cases, self.result = name, cases, result
        self.scores = {name: fmean(case.scores[name] for case in cases) for name in cases[0].scores}
        self.score: float = next(iter(self.scores.values()))
        self.interval = interval(self.score, len(cases))
        self.usage: Usage = result.usage
        self.saved: Usage = result.saved
        self.seconds: float = result.seconds
        self.error: str = result.error
        self.earlier = earlier  # what its table and its page compare it with

    def scores_by_case(self) -> ScoresByCase:
        """Without the cases that an early stop may have cut short."""
        return {case.key: case.scores for case in self.cases if not (self.error and case.error)}

    def compare(self, earlier: Evaluation) -> Comparison:
        """A paired test of the first score, over the cases that both have."""
        if not isinstance(earlier, Evaluation):
            raise ConfigError(f"compare() takes an earlier Evaluation, not a {type(earlier).__name__}.")
        comparison = self.against(earlier.scores_by_case())
        if not comparison:
            raise ConfigError("The two evaluations have no case with the same inputs. Run both on the same cases.")
        return comparison

    def against(self, before: ScoresByCase) -> Comparison | None:
        keys = before.keys() & self.scores_by_case().keys()
        shared = [case for case in self.cases if case.key in keys]
        return Comparison(shared, before) if shared else None

    def report(self, path: str | os.PathLike[str], earlier: Evaluation | None = None) -> Path:
        """Write one self-contained HTML page. It compares with `earlier`, by default the one that was resumed."""
        comparison = self.compare(earlier) if earlier else self.against(self.earlier)
        values = self._values(comparison) | page_helpers()
        return pages.write(pages.render("evaluation.html", "microcrew.evals", **values), path)

    def _repr_html_(self) -> str:
        return pages.render("notebook.html", "microcrew.evals", **self._values(self.against(self.earlier)))

    def __str__(self) -> str:
        comparison = self.against(self.earlier)
        lines = [f"{self.name}: {self.score:.1%} {self._precision()}"]
        if len(self.scores) > 1:
            lines.append(dotted(*(f"{name} {score:.1%}" for name, score in self.scores.items())))
        lines.append(self._cost())
        if self.error:
            lines.append(f"It stopped early, and the cases that were left score 0: {one_line(self.error, 400)}")
        if comparison:
            lines.append(f"Against the earlier one: {comparison}")
        lines += text_table(lines_of(self.cases, comparison))
        return harmless("\n".join(lines))

    def __repr__(self) -> str:
        return f"Evaluation(score={self.score:.3g}, cases={len(self.cases)}, usage={self.usage!r})"

    def _values(self, comparison: Comparison | None) -> dict[str, Any]:
        return {
            "evaluation": self,
            "precision": self._precision(),
            "cost": self._cost(),
            "comparison": comparison,
            "lines": lines_of(self.cases, comparison),
            "confusion": confusion(self.cases),
        }

    def _precision(self) -> str:
        low, high = self.interval
        repeats = len(self.cases[0].samples)
        each = f", {repeats} samples of each" if repeats > 1 else ""
        return f"on {count(len(self.cases), 'case')}{each} (95% interval {low:.0%} to {high:.0%})"

    def _cost(self) -> str:
        return dotted(
            duration(self.seconds), count(self.usage.requests, "request"), spent(self.usage), saving(self.saved)
        )


# An evaluation's cases as people read them: failures first, and which labels were confused.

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
    from microcrew._messages import label
    from microcrew.views.pages import Seen
    from microcrew.views.progress import Progress
    from microcrew.views.report import transcript, value_block
    from microcrew.views.timeline import rows_of

    def nodes_of(sample: Sample) -> list[Any]:
        rows = rows_of(sample.trace.events, Progress(sample.trace.events))
        return [row for row in rows if row.own and not row.children]

    return {"nodes_of": nodes_of, "label": label, "seen": Seen(), "transcript": transcript, "value_block": value_block}
