"""A case with its scores, and what changed for the cases that two evaluations share."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist, fmean
from typing import Any

from microcrew._core.trace import Trace
from microcrew._messages import label
from microcrew._values import digest
from microcrew.events import ModelFinished, ModelStarted, ToolFinished
from microcrew.result import Result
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
    ran: bool = True  # False if a service gave no reply or the evaluation stopped, so that its score says nothing.

    @property
    def score(self) -> float:
        return next(iter(self.scores.values()))

    @property
    def is_finished(self) -> bool:
        """If not, the next evaluation goes on from where this sample stopped."""
        tool_failed = any(isinstance(event, ToolFinished) and event.failed for event in self.trace.events)
        return self.ran and (self.result.status == "done" or (self.result.status == "failed" and not tool_failed))

    def unanswered(self) -> str:
        """Says so if a request got no reply. The run may have gone on without it, as when the agent was a tool."""
        last = {event.path: event for event in self.trace.events if isinstance(event, ModelStarted | ModelFinished)}
        waiting = (path for path, event in last.items() if isinstance(event, ModelStarted))
        return next((f"The model gave {label(path)} no reply." for path in waiting), "")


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
        return min(self.samples, key=lambda sample: (sample.ran, not sample.error, *sample.scores.values()))

    @property
    def result(self) -> Result:
        return self.worst.result

    @property
    def error(self) -> str:
        return self.worst.error

    @property
    def ran(self) -> bool:
        """False if it could not be run or judged. It is then compared with nothing, and is tried again next time."""
        return all(sample.ran for sample in self.samples)

    @property
    def fingerprint(self) -> str:
        """Of all that its models were asked, and of its scores."""
        requests = [event for one in self.samples for event in one.trace.events if isinstance(event, ModelStarted)]
        asked = sorted([request.model, *(message.content for message in request.messages)] for request in requests)
        return digest([asked, self.scores])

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


# How far a score can be trusted. The unit is the case, since the repeats of one case are not independent.

Z = NormalDist().inv_cdf(0.975)
GRID = 720_720  # a multiple of 1 to 16, so that means over repeats are whole numbers, and ties stay ties
MAX_EXACT_CASES = 1_000
MAX_EXACT_STEPS = 100_000


def interval(mean: float, cases: int) -> tuple[float, float]:
    """Wilson's 95% interval. Scores between 0 and 1 vary less than passes and fails, so for them it errs wide."""
    centre = (mean + Z**2 / (2 * cases)) / (1 + Z**2 / cases)
    radius = Z * math.sqrt(mean * (1 - mean) / cases + Z**2 / (4 * cases**2)) / (1 + Z**2 / cases)
    return (0.0 if mean == 0 else centre - radius, 1.0 if mean == 1 else centre + radius)


def p_value(differences: Sequence[float]) -> float:
    """How often a change this large, either way, would come about if each case's difference had a random sign.

    For passes and fails this is McNemar's exact test. Where there are too many sums to count, they are taken as normal.
    """
    steps = [round(difference * GRID) for difference in differences]
    sizes = Counter(abs(step) for step in steps if step)
    observed = abs(sum(steps))
    sums = Counter({0: 1})  # how many choices of signs give each sum
    for size, cases in sizes.items():
        if sizes.total() > MAX_EXACT_CASES or len(sums) * (cases + 1) > MAX_EXACT_STEPS:
            return 2 * NormalDist(0, math.hypot(*steps)).cdf(-observed)
        before, sums = sums, Counter()
        for rising in range(cases + 1):
            shift, choices = size * (2 * rising - cases), math.comb(cases, rising)
            for total, ways in before.items():
                sums[total + shift] += ways * choices
    return sum(ways for total, ways in sums.items() if abs(total) >= observed) / sums.total()
