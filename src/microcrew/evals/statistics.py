"""How far a score can be trusted. The unit is the case, since the repeats of one case are not independent."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from statistics import NormalDist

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
