"""The interval and the paired test, against SciPy."""

import random

import pytest
from scipy import stats

from microcrew import Crew, step
from microcrew.evals import evaluate


def scored(scores, repeats=1):
    with Crew() as crew:

        @step
        async def nothing():
            return None

    cases = [{"number": number} for number in range(len(scores))]

    async def score(result, case):
        return scores[case["number"]]

    return evaluate(crew, cases, score, repeats=repeats, verbose=False)


@pytest.mark.parametrize(("passed", "cases"), [(0, 1), (1, 1), (0, 10), (10, 10), (2, 3), (17, 20), (95, 200)])
def test_the_interval_is_wilsons(passed, cases):
    wilson = stats.binomtest(passed, cases).proportion_ci(method="wilson")
    assert scored([1] * passed + [0] * (cases - passed)).interval == pytest.approx(wilson)


def test_repeats_that_agree_do_not_narrow_the_interval_or_make_a_change_significant():
    assert scored([1, 1, 0], repeats=20).interval == scored([1, 1, 0]).interval
    assert not scored([1, 1, 1], repeats=20).compare(scored([0, 0, 0], repeats=20)).significant


@pytest.mark.parametrize(("fixed", "broken"), [(1, 0), (5, 0), (6, 0), (3, 3), (2, 10), (60, 40)])
def test_passes_and_fails_are_compared_by_mcnemars_exact_test(fixed, broken):
    change = scored([1] * fixed + [0] * broken + [1, 0]).compare(scored([0] * fixed + [1] * broken + [1, 0]))
    exact = stats.binomtest(fixed, fixed + broken).pvalue
    assert (change.p_value, change.significant) == (pytest.approx(exact), exact < 0.05)
    assert (len(change.fixed), len(change.broken)) == (fixed, broken)


@pytest.mark.parametrize(("cases", "levels", "tolerance"), [(10, 3, 1e-9), (11, 1000, 1e-3), (80, 10**6, 0.02)])
def test_other_scores_are_compared_by_a_paired_permutation_test(cases, levels, tolerance):
    rng = random.Random(cases)
    before, after = ([rng.randint(0, levels) / levels for _ in range(cases)] for _ in range(2))
    reference = stats.permutation_test(
        (after, before), lambda a, b, axis: (a - b).mean(axis), permutation_type="samples", random_state=0
    )
    change = scored(after).compare(scored(before))
    assert change.p_value == pytest.approx(reference.pvalue, abs=tolerance)
    assert change.change == pytest.approx(reference.statistic)


def test_no_change_is_not_significant():
    change = scored([1, 0]).compare(scored([1, 0]))
    assert (change.change, change.p_value, change.significant) == (0, 1, False)
