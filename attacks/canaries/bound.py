"""A lower bound on epsilon, from how well two worlds can be told apart."""

import math

from torch import Tensor

CONFIDENCE = 0.95
_FALSE_POSITIVES = (0, 3, 15, 63, 255)


def epsilon_lower_bound(present: Tensor, absent: Tensor, delta: float) -> float:
    """From independent scores of canaries that took part, and of those that did not.

    An (epsilon, delta)-private mechanism has TPR <= exp(epsilon) FPR + delta at every threshold.
    The thresholds are fixed order statistics of `absent`. Both rates are bounded by Clopper and
    Pearson's intervals, and all these bounds hold together with probability `CONFIDENCE`.

    Jagielski, Ullman and Oprea, "Auditing Differentially Private Machine Learning", NeurIPS 2020.
    """
    from scipy.stats import beta

    risk = (1 - CONFIDENCE) / (2 * len(_FALSE_POSITIVES))
    ordered, bound = absent.sort(descending=True).values, 0.0
    for alarms in (count for count in _FALSE_POSITIVES if count < len(absent)):
        if hits := int((present > ordered[alarms]).sum()):
            least_tpr = beta.ppf(risk, hits, len(present) - hits + 1)
            most_fpr = beta.ppf(1 - risk, alarms + 1, len(absent) - alarms)
            bound = max(bound, math.log(max(least_tpr - delta, 1e-300) / most_fpr))
    return bound
