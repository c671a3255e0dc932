"""`Evaluation`: how a crew did on its cases."""

from __future__ import annotations

import os
from pathlib import Path
from statistics import fmean
from typing import Any

from microcrew.evals import showing, statistics
from microcrew.evals.cases import Case, Comparison, ScoresByCase
from microcrew.records.errors import ConfigError
from microcrew.records.usage import Usage
from microcrew.result import Result
from microcrew.views import pages
from microcrew.views.words import count, dotted, duration, harmless, one_line, saving, spent


class Evaluation:
    """`usage` is what was spent now, and `saved` what the replayed calls cost when they were made.

    `error` says why it stopped early, such as a spent budget. `result` is the one run of all the cases.
    """

    def __init__(self, name: str, cases: list[Case], result: Result, earlier: ScoresByCase) -> None:
        self.name, self.cases, self.result = name, cases, result
        self.scores = {name: fmean(case.scores[name] for case in cases) for name in cases[0].scores}
        self.score: float = next(iter(self.scores.values()))
        self.interval = statistics.interval(self.score, len(cases))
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
        values = self._values(comparison) | showing.page_helpers()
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
        lines += showing.text_table(showing.lines_of(self.cases, comparison))
        return harmless("\n".join(lines))

    def __repr__(self) -> str:
        return f"Evaluation(score={self.score:.3g}, cases={len(self.cases)}, usage={self.usage!r})"

    def _values(self, comparison: Comparison | None) -> dict[str, Any]:
        return {
            "evaluation": self,
            "precision": self._precision(),
            "cost": self._cost(),
            "comparison": comparison,
            "lines": showing.lines_of(self.cases, comparison),
            "confusion": showing.confusion(self.cases),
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
