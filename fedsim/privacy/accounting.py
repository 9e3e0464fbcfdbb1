"""Epsilon for repeated Gaussian noise, through dp-accounting."""

import logging
import math
from functools import cache
from typing import Any, Literal

from fedsim.errors import InputError

Accountant = Literal["rdp", "pld"]

_NOISE_RANGE = (1e-2, 1e6)


def epsilon(
    rate: float, noise: float, steps: int, delta: float, accountant: Accountant = "rdp"
) -> float:
    """For `steps` Poisson-sampled Gaussian mechanisms, against adding or removing one member."""
    import dp_accounting

    if not steps or not rate:
        return 0.0
    if not noise:
        return math.inf
    if accountant == "rdp":
        orders, divergences = _renyi_divergences(rate, noise)
        return float(dp_accounting.rdp.compute_epsilon(orders, steps * divergences, delta)[0])
    if rate == 1:
        return float(dp_accounting.get_epsilon_gaussian(noise / math.sqrt(steps), delta))
    tight = dp_accounting.pld.PLDAccountant().compose(_event(rate, noise), steps)
    return float(tight.get_epsilon(delta))


def least_noise(
    target: float, rate: float, steps: int, delta: float, accountant: Accountant
) -> float:
    """The noise multiplier, to four digits and rounded up, that keeps epsilon within `target`."""
    from scipy.optimize import brentq

    def solve(kind: Accountant, low: float, high: float) -> float:
        def excess(noise: float) -> float:
            return epsilon(rate, noise, steps, delta, kind) - target

        if excess(high) > 0:
            raise InputError(
                f"privacy.epsilon: no noise reaches {target:g} here. Raise it, or delta."
            )
        return low if excess(low) <= 0 else float(brentq(excess, low, high, rtol=1e-6))

    noise = solve("rdp", *_NOISE_RANGE)
    if accountant == "pld":  # slow at small noise, so search just below RDP's looser answer
        noise = solve("pld", noise / 2, noise * 1.01)
    unit = 10.0 ** (math.floor(math.log10(noise)) - 3)
    return float(f"{math.ceil(noise * (1 + 2e-6) / unit) * unit:.4g}")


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
    one_step = dp_accounting.rdp.RdpAccountant().compose(_event(rate, noise))
    return one_step.orders, one_step.rdp
