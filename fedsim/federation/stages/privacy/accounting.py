"""Epsilon for repeated Gaussian noise."""

import logging
import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, Literal

from fedsim.core.errors import InputError
from fedsim.federation.stages.privacy import loss_distributions

Accountant = Literal["rdp", "pld"]
Exposure = dict[float, int]
"""For each sampling rate, the most noised steps that any client has taken at it."""

_NOISE_RANGE = (1e-2, 1e6)
_MARGIN = 1 + 2e-6  # for the tolerance of the search


def epsilon(
    rate: float, noise: float, steps: int, delta: float, accountant: Accountant = "rdp"
) -> float:
    """For `steps` Poisson-sampled Gaussian mechanisms, against adding or removing one member."""
    if not steps or not rate:
        return 0.0
    if not noise:
        return math.inf
    if accountant == "pld" and rate < 1:
        tight = loss_distributions.epsilon(rate, noise, steps, delta)
        if tight < math.inf:  # or delta is below the rounding errors, which RDP does not have
            return tight
        accountant = "rdp"
    if accountant == "rdp":
        return composed_epsilon([(rate, noise, steps)], delta)
    import dp_accounting

    return float(dp_accounting.get_epsilon_gaussian(noise / math.sqrt(steps), delta))


def composed_epsilon(mechanisms: Sequence[tuple[float, float, int]], delta: float) -> float:
    """Of several on the same data, each with its rate, noise and steps. Their divergences add."""
    if not mechanisms:
        return 0.0
    import dp_accounting

    orders, _ = _renyi_divergences(*mechanisms[0][:2])
    total = sum(steps * _renyi_divergences(rate, noise)[1] for rate, noise, steps in mechanisms)
    return float(dp_accounting.rdp.compute_epsilon(orders, total, delta)[0])


def greatest_epsilon(
    exposure: Exposure, noise: float, delta: float, accountant: Accountant
) -> float:
    each = (epsilon(rate, noise, steps, delta, accountant) for rate, steps in _frontier(exposure))
    return max(each, default=0.0)


def least_noise_for_all(
    target: float, exposure: Exposure, delta: float, accountant: Accountant
) -> float:
    """Start with the likely worst, so that the others need only be checked."""
    noise = 0.0
    for rate, steps in sorted(_frontier(exposure), key=lambda pair: -(pair[0] ** 2) * pair[1]):
        if not noise or epsilon(rate, noise, steps, delta, accountant) > target:
            noise = max(noise, least_noise(target, rate, steps, delta, accountant))
    return noise


def _frontier(exposure: Exposure) -> Iterator[tuple[float, int]]:
    """Epsilon grows with the rate and with the steps, so a pair below another in both can go."""
    most = -1
    for rate, steps in sorted(exposure.items(), reverse=True):
        if steps > most:
            yield rate, (most := steps)


def least_noise(
    target: float, rate: float, steps: int, delta: float, accountant: Accountant
) -> float:
    """The noise multiplier, to four digits and rounded up, that keeps epsilon within `target`."""
    from scipy.optimize import brentq

    excess = cache(lambda noise: epsilon(rate, noise, steps, delta, accountant) - target)
    low, high = _NOISE_RANGE
    if excess(high) > 0:
        raise InputError(f"privacy.epsilon: no noise reaches {target:g} here. Raise it, or delta.")
    if accountant == "pld" and rate < 1:  # each trial is costly, so begin near the usual answers
        trial = 1.0
        while low < trial < high:
            if excess(trial) > 0:
                low, trial = trial, trial * 2
            else:
                high, trial = trial, trial / 2
    noise = low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=1e-6))
    return _rounded_up(noise * _MARGIN)


def _rounded_up(value: float) -> float:
    last_digit = 10.0 ** (math.floor(math.log10(value)) - 3)
    return float(f"{math.ceil(value / last_digit) * last_digit:.4g}")


def membership_advantage(relative_entropy: float) -> float:
    """The lesser of Pinsker's and Bretagnolle and Huber's bounds on total variation."""
    return min(math.sqrt(relative_entropy / 2), math.sqrt(-math.expm1(-relative_entropy)))


def _event(rate: float, noise: float) -> Any:
    import dp_accounting

    gaussian = dp_accounting.GaussianDpEvent(noise)
    return gaussian if rate == 1 else dp_accounting.PoissonSampledDpEvent(rate, gaussian)


@cache
def _renyi_divergences(rate: float, noise: float) -> tuple[Any, Any]:
    import dp_accounting

    logging.getLogger("absl").setLevel(logging.ERROR)  # it warns of each order that it leaves out
    # Without a handler on the root logger, absl would install its own for good.
    logging.root.addHandler(placeholder := logging.NullHandler())
    try:
        one_step = dp_accounting.rdp.RdpAccountant().compose(_event(rate, noise))
    finally:
        logging.root.removeHandler(placeholder)
    return one_step.orders, one_step.rdp
