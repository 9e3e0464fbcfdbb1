"""Comparing two settings seed by seed. Runs with one seed share split, start and cohorts."""

import math
from statistics import fmean, stdev
from typing import NamedTuple

CONFIDENCE = 0.95


class Difference(NamedTuple):
    mean: float
    margin: float | None
    """Half the width of the confidence interval. One pair gives none."""

    @property
    def may_be_zero(self) -> bool:
        return abs(self.mean) <= (self.margin or 0)


def paired_difference(values: dict[int, float], others: dict[int, float]) -> Difference | None:
    """The mean of the n differences d over the common seeds, with Student's interval.

    margin = t(0.975, n - 1) stdev(d) / sqrt(n)
    """
    differences = [value - others[seed] for seed, value in values.items() if seed in others]
    if not differences or not all(map(math.isfinite, differences)):
        return None
    if (count := len(differences)) == 1:
        return Difference(differences[0], None)
    from scipy.special import stdtrit

    quantile = float(stdtrit(count - 1, (1 + CONFIDENCE) / 2))
    return Difference(fmean(differences), quantile * stdev(differences) / math.sqrt(count))
