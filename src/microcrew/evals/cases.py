"""A case with its scores, and what changed for the cases that two evaluations share."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

from microcrew.evals.statistics import p_value
from microcrew.result import Result
from microcrew.runtime.trace import Trace
from microcrew.views.words import count, dotted

ScoresByCase = Mapping[str, Mapping[str, float]]  # by the case's key, then by the score's name


@dataclass(frozen=True)
class Sample:
    """One run of one case. `error` says why the run or a score failed, and `reason` is a rubric's."""

    result: Result
    trace: Trace = field(repr=False)
    scores: dict[str, float]
    error: str = ""
    reason: str = ""

    @property
    def score(self) -> float:
        return next(iter(self.scores.values()))


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """Its scores are means over its repeats, and its `result` and `error` are those of the worst one."""

    inputs: dict[str, Any]
    expected: Any
    samples: list[Sample]
    key: str  # by which another evaluation knows it: its inputs, and how many equal cases came before it

    @property
    def scores(self) -> dict[str, float]:
        return {name: fmean(sample.scores[name] for sample in self.samples) for name in self.samples[0].scores}

    @property
    def score(self) -> float:
        return fmean(sample.score for sample in self.samples)

    @property
    def worst(self) -> Sample:
        return min(self.samples, key=lambda sample: (not sample.error, *sample.scores.values()))

    @property
    def result(self) -> Result:
        return self.worst.result

    @property
    def error(self) -> str:
        return self.worst.error

    def __repr__(self) -> str:
        return f"Case(inputs={self.inputs!r}, score={self.score:g}, error={self.error!r})"


class Comparison:
    """Over the `shared` cases: those whose score rose, those whose score fell, and the change in the mean."""

    def __init__(self, shared: list[Case], before: ScoresByCase) -> None:
        changes = {case: round(case.score - _counterpart(case, before[case.key]), 12) for case in shared}
        self.shared = shared
        self.fixed = [case for case in shared if changes[case] > 0]
        self.broken = [case for case in shared if changes[case] < 0]
        self.change = fmean(changes.values())
        self.p_value = p_value(list(changes.values()))
        self.significant = self.p_value < 0.05

    def __repr__(self) -> str:
        chance = "p < 0.001" if self.p_value < 0.001 else f"p = {self.p_value:.2g}"
        return dotted(
            f"{100 * self.change:+.1f} points on {count(len(self.shared), 'case')}",
            f"{len(self.fixed):,} fixed",
            f"{len(self.broken):,} broken",
            f"significant ({chance})" if self.significant else f"could be chance ({chance})",
        )


def _counterpart(case: Case, earlier: Mapping[str, float]) -> float:
    """The earlier score that has the name of this case's first, or else the earlier first."""
    name = next(iter(case.scores))
    return earlier.get(name, next(iter(earlier.values())))
