"""`Evaluation`: how a crew did on its cases."""

from __future__ import annotations

import os
from collections import Counter
from itertools import groupby
from operator import attrgetter, itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from microcrew._messages import Usage, label
from microcrew.errors import ConfigError
from microcrew.evals.cases import Case, Comparison, Sample, ScoresByCase, interval
from microcrew.evals.scores import read_as
from microcrew.result import Result
from microcrew.views import pages
from microcrew.views.progress import Progress
from microcrew.views.report import transcript, value_block
from microcrew.views.timeline import rows_of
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

    `error` says why some cases could not be run, such as an outage or a spent budget.
    `result` is the one run of all the cases.
    """

    def __init__(self, name: str, cases: list[Case], result: Result) -> None:
        self.name, self.cases, self.result = name, cases, result
        self.scores = {name: fmean(case.scores[name] for case in cases) for name in cases[0].scores}
        self.score: float = next(iter(self.scores.values()))
        self.interval = interval(self.score, len(cases))
        self.usage: Usage = result.usage
        self.saved: Usage = result.saved
        self.seconds: float = result.seconds
        self.not_run = [case for case in cases if not case.ran]
        self.error: str = result.error or next((case.error for case in self.not_run), "")
        self.earlier: ScoresByCase = {}  # What its table and its page compare it with.

    def scores_by_case(self) -> ScoresByCase:
        """Of the cases that could be run."""
        return {case.key: case.scores for case in self.cases if case.ran}

    def compare(self, earlier: Evaluation) -> Comparison:
        """A paired test of the first score, over the cases that both have."""
        if not isinstance(earlier, Evaluation):
            raise ConfigError(f"compare() takes an earlier Evaluation, not a {type(earlier).__name__}.")
        comparison = self.against(earlier.scores_by_case())
        if not comparison:
            raise ConfigError("The two evaluations share no case that was run. Run both on the same cases.")
        return comparison

    def against(self, before: ScoresByCase) -> Comparison | None:
        keys = before.keys() & self.scores_by_case().keys()
        shared = [case for case in self.cases if case.key in keys]
        return Comparison(shared, before) if shared else None

    def report(self, path: str | os.PathLike[str], earlier: Evaluation | None = None) -> Path:
        """Write one self-contained HTML page. It compares with `earlier`, by default the one that was resumed."""
        comparison = self.compare(earlier) if earlier else self.against(self.earlier)
        return pages.write(pages.render("evaluation.html", "microcrew.evals", **self._values(comparison)), path)

    def _repr_html_(self) -> str:
        return pages.render("notebook.html", "microcrew.evals", **self._values(self.against(self.earlier)))

    def __str__(self) -> str:
        comparison = self.against(self.earlier)
        lines = [f"{self.name}: {self.headline()}"]
        if len(self.scores) > 1:
            lines.append(dotted(*(f"{name} {score:.1%}" for name, score in self.scores.items())))
        lines.append(self._cost())
        if self.error:
            lines.append(f"{self._shortfall()}: {one_line(self.error, 400)}")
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
            "shortfall": self._shortfall(),
            "shortlist": shortlist,
            "comparison": comparison,
            "lines": lines_of(self.cases, comparison),
            "confusion": confusion(self.cases),
        } | page_helpers()

    def headline(self) -> str:
        return f"{self.score:.1%} {self._precision()}"

    def _precision(self) -> str:
        low, high = self.interval
        repeats = len(self.cases[0].samples)
        each = f", {repeats} samples of each" if repeats > 1 else ""
        return f"on {count(len(self.cases), 'case')}{each} (95% interval {low:.0%} to {high:.0%})"

    def _shortfall(self) -> str:
        stopped = "It stopped early. " if self.result.error else ""
        return f"{stopped}{len(self.not_run):,} of the cases could not be run, and count as 0 until they are"

    def _cost(self) -> str:
        return dotted(
            duration(self.seconds), count(self.usage.requests, "request"), spent(self.usage), saving(self.saved)
        )


# An evaluation's cases as people read them: failures first, and which labels were confused.

MAX_LINES = 10  # of the table in a terminal
MAX_LABELS, MAX_LABEL_LENGTH = 20, 100
ORDER = ("broken", "failed", "missed", "fixed", "not run", "passed")


class Line(NamedTuple):
    number: int
    case: Case
    outcome: str  # one of ORDER

    @property
    def score(self) -> str:
        return f"{self.case.score:.0%}" if self.case.ran else ""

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
        return "failed" if case.ran else "not run"
    return "passed" if min(case.scores.values()) == 1 else "missed"


def shortlist(lines: list[Line], most: int) -> tuple[list[Line], str]:
    """The first few of each outcome, so that many misses hide no fixed case, and a sentence on the others."""
    ranked = [(rank, line) for _, alike in groupby(lines, attrgetter("outcome")) for rank, line in enumerate(alike)]
    left_out = {line.number for _, line in sorted(ranked, key=itemgetter(0))[most:]}
    others = Counter(line.outcome for line in lines if line.number in left_out)
    more = ", ".join(f"{number:,} more {outcome}" for outcome, number in others.items())
    return [line for line in lines if line.number not in left_out], more and f"and {more}"


def text_table(lines: list[Line]) -> list[str]:
    shown, more = shortlist([line for line in lines if line.outcome != "passed"], MAX_LINES)
    rows = [("CASE", "", "SCORE", "INPUTS", "EXPECTED", "CAME")]
    for line in shown:
        texts = (
            one_line(line.inputs, 36),
            one_line(line.expected, 20),
            one_line(line.came, 120 if line.case.error else 36),
        )
        rows.append((str(line.number), line.outcome, line.score, *texts))
    return ["", *columns(rows), *filter(None, [more])] if shown else []


def confusion(cases: list[Case]) -> Counter[tuple[str, str]]:
    """How often each label came where each was expected. Of many labels, it has those that were most confused."""
    done = [(case, sample) for case in cases for sample in case.samples if sample.result.status == "done"]
    pairs = Counter(_labels(case, sample) for case, sample in done if case.expected is not None)
    expected = {wanted for wanted, _ in pairs}
    misses = [pair for pair, _ in pairs.most_common() if pair[0] != pair[1]]
    are_labels = len(expected) < len({case for case, _ in done}) or any(came in expected for _, came in misses)
    if not are_labels or any(len(label) > MAX_LABEL_LENGTH for label in expected):
        return Counter()
    # An answer that is a sentence, or that came only once, gets no column of its own.
    confused = [label for pair in misses for label in pair if label in expected or pairs[pair] > 1]
    short = [label for label in dict.fromkeys([*confused, *sorted(expected)]) if len(label) <= MAX_LABEL_LENGTH]
    shown = short[:MAX_LABELS]
    kept = (pair for pair in pairs.elements() if pair[0] in shown)
    return Counter((wanted, came if came in shown else "(other)") for wanted, came in kept)


def _labels(case: Case, sample: Sample) -> tuple[str, str]:
    output = sample.result.output
    try:
        expected = read_as(output, case.expected)
    except ConfigError:
        expected = case.expected
    return readable(expected)[0].strip(), readable(output)[0].strip()


def page_helpers() -> dict[str, Any]:
    """What the page needs to show each case's run."""

    def nodes_of(sample: Sample) -> list[Any]:
        rows = rows_of(sample.trace.events, Progress(sample.trace.events))
        return [row for row in rows if row.own and (row.kind == "agent" or not row.children)]

    functions = {function.__name__: function for function in (nodes_of, label, transcript, value_block)}
    return functions | {"seen": pages.Seen()}
