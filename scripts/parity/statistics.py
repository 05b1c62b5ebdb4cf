"""The equivalence test: two one-sided t-tests on the paired differences. docs/design/checks.md gives the reasoning."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

import numpy as np
from scipy import stats

ALPHA = 0.05
POWER = 0.8
FEWEST_SEEDS = 3  # for a pass: two differences agree by chance too often to estimate the spread
MOST_SEEDS = 10_000


class Verdict(StrEnum):
    EQUIVALENT = "equivalent"
    DIFFERENT = "different"
    INCONCLUSIVE = "inconclusive"


@dataclass(frozen=True)
class Sample:
    """One number for each seed, summarised."""

    count: int
    mean: float
    spread: float  # the standard deviation; NaN for one seed

    @classmethod
    def of(cls, values: Sequence[float], least_spread: float = 0.0) -> "Sample":
        spread = max(float(np.std(values, ddof=1)), least_spread) if len(values) > 1 else math.nan
        return cls(len(values), float(np.mean(values)), spread)

    def interval(self, alpha: float) -> tuple[float, float]:
        """The mean's confidence interval, each end of which is wrong with probability `alpha`."""
        if self.count < 2:
            return -math.inf, math.inf
        reach = float(stats.t.isf(alpha, self.count - 1)) * self.spread / math.sqrt(self.count)
        return self.mean - reach, self.mean + reach


def alpha_at(look: int) -> float:
    """Each addition of seeds (a look) is another chance of a false pass. Halving keeps the total under 2 × ALPHA."""
    return ALPHA / 2 ** (look - 1)


def equivalence_p_value(gap: Sample, margin: float) -> float:
    if gap.count < 2:
        return math.nan
    return float(stats.t.sf((margin - abs(gap.mean)) * math.sqrt(gap.count) / gap.spread, gap.count - 1))


def decide(gap: Sample, margin: float, alpha: float = ALPHA) -> Verdict:
    low, high = gap.interval(alpha)
    if gap.count >= FEWEST_SEEDS and -margin < low and high < margin:
        return Verdict.EQUIVALENT
    low, high = gap.interval(alpha / 2)  # a false alarm can come from either side, so the two share alpha
    if low > margin or high < -margin:
        return Verdict.DIFFERENT
    return Verdict.INCONCLUSIVE


def likely_gap(gap: Sample) -> float:
    """The true gap to assume when planning: 0, unless the confidence interval excludes it."""
    low, high = gap.interval(ALPHA)
    return 0.0 if low <= 0 <= high else gap.mean


def seeds_needed(gap: Sample, margin: float, alpha: float = ALPHA) -> int | None:
    """How many seeds in all reach a verdict with probability POWER, or None if MOST_SEEDS do not."""
    if gap.count < 2:
        return FEWEST_SEEDS
    counts = np.arange(max(gap.count + 1, FEWEST_SEEDS), MOST_SEEDS + 1)
    student, error, truth = stats.t(counts - 1), gap.spread / np.sqrt(counts), abs(likely_gap(gap))

    def chance_to_clear(distance: float, level: float) -> np.ndarray:
        return student.cdf(distance / error - student.isf(level))

    if truth < margin:
        power = chance_to_clear(margin - truth, alpha) + chance_to_clear(margin + truth, alpha) - 1
    else:
        power = chance_to_clear(truth - margin, alpha / 2)
    enough = counts[power >= POWER]
    return int(enough[0]) if len(enough) else None
