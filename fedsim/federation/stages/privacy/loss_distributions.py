"""Epsilon of the Poisson-sampled Gaussian mechanism, from dp-accounting's loss distributions.

The library's accountant starts afresh for each number of steps, on a grid of one width. A run asks
in every round, so here the grid fits the mechanism, and compositions are kept and built upon. Each
approximation can only raise epsilon.
"""

import math
from functools import lru_cache
from typing import Any

import numpy as np

_FINEST_WIDTH = 1e-4
_POINTS_A_DEVIATION = 25
_BITS_OF_STEPS = 11
_ROUNDING_A_STEP = 2e-16
_LOG_TAIL_MASS = -38  # below the rounding; the losses beyond count as infinite
_LARGEST_EXPONENT = 600


def epsilon(rate: float, noise: float, steps: int, delta: float) -> float:
    """Against adding or removing one member. It is infinite if `delta` is lost in rounding."""
    # Charging up to 0.1% more steps lets the later rounds of a long run share their answers.
    stride = 1 << max(0, steps.bit_length() - _BITS_OF_STEPS)
    return _epsilon(rate, noise, math.ceil(steps / stride) * stride, delta)


@lru_cache(maxsize=1024)
def _epsilon(rate: float, noise: float, steps: int, delta: float) -> float:
    from dp_accounting.pld import common

    losses = _composed(rate, noise, steps)
    allowed = delta - steps * _ROUNDING_A_STEP
    if losses.get_delta_for_epsilon(math.inf) >= allowed:
        return math.inf
    if losses.get_delta_for_epsilon(_LARGEST_EXPONENT) <= allowed:
        return float(losses.get_epsilon_for_delta(allowed))
    # That method needs exp(-epsilon), which would underflow.
    search = common.BinarySearchParameters(0, math.inf, _LARGEST_EXPONENT, tolerance=0.01)
    return float(common.inverse_monotone_function(losses.get_delta_for_epsilon, allowed, search))


@lru_cache(maxsize=256)  # under DP-SGD each size of client has its own rate
def _composed(rate: float, noise: float, steps: int) -> Any:
    """The binary digits of `steps` decide the parts, so a resumed run gets the same bits."""
    from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

    if steps == 1:
        return from_gaussian_mechanism(
            noise,
            sampling_prob=rate,
            value_discretization_interval=_grid_width(rate, noise),
            log_mass_truncation_bound=_LOG_TAIL_MASS,
        )
    lowest_bit = steps & -steps
    part = min(lowest_bit, steps // 2)
    return _composed(rate, noise, steps - part).compose(_composed(rate, noise, part))


def _grid_width(rate: float, noise: float) -> float:
    """A share of the deviation of one step's loss: a fixed width is either slow or loose."""
    variance = np.logaddexp(math.log1p(-(rate**2)), 2 * math.log(rate) + noise**-2)
    width = math.sqrt(max(variance, 0)) / _POINTS_A_DEVIATION
    return max(width, _FINEST_WIDTH)
