import math

import numpy as np
import pytest
from scipy import stats

from halfstep.scripts.parity.statistics import (
    ALPHA,
    Sample,
    Verdict,
    alpha_at,
    decide,
    equivalence_p_value,
    seeds_needed,
)

MARGIN = 0.3
TRIALS = 1000


def studies(truth, spread, seeds):
    """Simulated paired differences, a study to a row."""
    return np.random.default_rng(0).normal(truth, spread, (TRIALS, seeds))


def share(verdict, differences):
    return np.mean([decide(Sample.of(row), MARGIN) is verdict for row in differences])


def with_sampling_error(level):
    return level + 2.5 * math.sqrt(level * (1 - level) / TRIALS)


@pytest.mark.parametrize("seeds", [3, 5, 30])
def test_the_interval_the_p_value_and_the_verdict_agree_with_scipy(seeds):
    rng, verdicts = np.random.default_rng(seeds), set()
    for shift in np.linspace(-0.9, 0.9, 13):
        baseline = rng.normal(76, 0.5, seeds)
        candidate = baseline + rng.normal(shift, 0.12, seeds)
        gap, paired = Sample.of(candidate - baseline), stats.ttest_rel(candidate, baseline)
        p_value = max(
            stats.ttest_rel(candidate + MARGIN, baseline, alternative="greater").pvalue,
            stats.ttest_rel(candidate - MARGIN, baseline, alternative="less").pvalue,
        )
        low, high = paired.confidence_interval(0.95)
        verdict = decide(gap, MARGIN)
        assert gap.interval(ALPHA) == pytest.approx(tuple(paired.confidence_interval(0.9)))
        assert equivalence_p_value(gap, MARGIN) == pytest.approx(p_value)
        assert (verdict is Verdict.EQUIVALENT) == (p_value < 0.05)
        assert (verdict is Verdict.DIFFERENT) == (low > MARGIN or high < -MARGIN)
        verdicts.add(verdict)
    assert verdicts == set(Verdict)


@pytest.mark.parametrize(("truth", "spread", "seeds"), [(MARGIN, 0.05, 3), (-MARGIN, 0.1, 5), (MARGIN, 0.5, 20)])
def test_a_true_gap_at_the_margin_passes_no_more_often_than_alpha(truth, spread, seeds):
    assert ALPHA / 2 < share(Verdict.EQUIVALENT, studies(truth, spread, seeds)) <= with_sampling_error(ALPHA)


def test_noise_alone_is_called_different_no_more_often_than_alpha():
    assert share(Verdict.DIFFERENT, studies(0, 30, 5)) <= with_sampling_error(ALPHA)


def test_adding_seeds_until_it_passes_stays_under_twice_alpha():
    differences = studies(MARGIN, 0.2, 20)
    passed = np.zeros(TRIALS, dtype=bool)
    for look, seeds in enumerate(range(3, 21), 1):
        so_far = stats.ttest_1samp(differences[:, :seeds], MARGIN, axis=1, alternative="less")
        passed |= so_far.pvalue < alpha_at(look)
    assert ALPHA < passed.mean() < 2 * ALPHA


@pytest.mark.parametrize("differences", [[0.0], [0.0, 0.001]])
def test_one_or_two_seeds_never_pass(differences):
    gap = Sample.of(differences)
    assert (decide(gap, MARGIN), seeds_needed(gap, MARGIN)) == (Verdict.INCONCLUSIVE, 3)


def test_seeds_that_agree_only_because_there_are_few_images_do_not_pass():
    assert decide(Sample.of([0.0] * 10, least_spread=100 / 50), MARGIN) is Verdict.INCONCLUSIVE
    assert decide(Sample.of([0.0] * 10, least_spread=100 / 50_000), MARGIN) is Verdict.EQUIVALENT


@pytest.mark.parametrize(
    ("seen", "truth", "verdict"), [(0.1, 0, Verdict.EQUIVALENT), (-0.55, -0.55, Verdict.DIFFERENT)]
)
def test_the_seeds_needed_reach_a_verdict_four_times_in_five(seen, truth, verdict):
    gap = Sample(count=5, mean=seen, spread=0.5)
    assert decide(gap, MARGIN) is Verdict.INCONCLUSIVE
    assert share(verdict, studies(truth, gap.spread, seeds_needed(gap, MARGIN))) == pytest.approx(0.81, abs=0.04)


def test_no_number_of_seeds_settles_a_gap_that_is_exactly_the_margin():
    assert seeds_needed(Sample(count=5, mean=MARGIN, spread=0.1), MARGIN) is None
