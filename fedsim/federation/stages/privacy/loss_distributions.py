"""Privacy loss distributions of the Poisson-sampled Gaussian mechanism, in milliseconds.

One step is discretised by "connect the dots" (Doroshenko et al., arXiv 2207.04380), whose epsilon
is an upper bound at any grid width, and steps are composed by FFT. dp-accounting does the same in
Python loops, at about a second for each number of steps; the tests hold this module to it.
"""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.float64]

FINEST = 1e-4
"""The grid width that dp-accounting uses. Every other is a multiple, and so never gives less."""

_POINTS_A_DEVIATION = 25
_DEVIATIONS = 9.8  # of the noise; the losses beyond count as infinite
_TAIL_MASS = 1e-15
_LARGEST_EXPONENT = 600
_ROUNDING_A_STEP = 2e-16
_NEGLIGIBLE = 1e-30


def epsilon(
    rate: float, noise: float, steps: int, delta: float, width: float | None = None
) -> float:
    """Against adding or removing one member. Left out, the grid follows one step's deviation."""
    if width is None:
        variance = np.logaddexp(math.log1p(-(rate**2)), 2 * math.log(rate) + noise**-2)
        deviation = math.sqrt(max(variance, 0))
        width = FINEST * max(1, math.floor(deviation / _POINTS_A_DEVIATION / FINEST))
    return max(step.epsilon(steps, delta) for step in _one_step(rate, noise, width))


class _Distribution:
    """One step's losses, `width` times the integers from `first` on, with one mass at infinity."""

    def __init__(self, first: int, width: float, deltas: Values) -> None:
        """`deltas` has the mechanism's delta with each of those losses as its epsilon."""
        deltas = np.minimum.accumulate(deltas.clip(0, 1))
        falls = np.diff(deltas) / math.expm1(width)
        masses = np.append(falls, 0) - np.append(0, falls) * math.exp(width)
        masses[0] += 1 - deltas[0]
        self._first, self._width, self._infinite = first, width, float(deltas[-1])
        self._masses = masses.clip(min=0)
        self._spectrum = np.empty(0, np.complex128)

        places = np.arange(len(masses))
        mean = places @ self._masses
        deviation = max(math.sqrt((places - mean) ** 2 @ self._masses), 1)
        self._orders = np.outer([-1, 1], 2.0 ** np.arange(-14, 4)) / deviation
        with np.errstate(divide="ignore"):
            logs = np.log(self._masses)
        self._log_moments = np.vectorize(lambda t: _log_sum(logs + t * places))(self._orders)

    def epsilon(self, steps: int, delta: float) -> float:
        low, masses = self._composed(steps)
        infinite = -math.expm1(steps * math.log1p(-self._infinite))
        allowed = delta - infinite - _TAIL_MASS - steps * _ROUNDING_A_STEP
        if allowed <= 0:
            return math.inf
        first = self._first * steps + low
        losses = (first + np.arange(len(masses)))[::-1] * self._width
        count = np.count_nonzero(losses > 0)
        losses, masses = losses[:count], masses[::-1][:count]
        # Summed over the losses from any one up, masses (1 - exp(e - losses)) is at most delta(e),
        # and equal to it over those above e. So the largest of the solutions is epsilon.
        excess = masses.cumsum() - allowed
        start = int(np.searchsorted(excess, 0, side="right"))
        if start == count:
            return 0.0
        # Against overflow. Limiting the exponent can only raise the result.
        scale = losses[start]
        discounted = (masses * np.exp((scale - losses).clip(max=_LARGEST_EXPONENT))).cumsum()
        return max(0.0, float(scale + np.log((excess[start:] / discounted[start:]).max())))

    def _composed(self, steps: int) -> tuple[int, Values]:
        """The first place, and the masses, outside which Chernoff's bound leaves `_TAIL_MASS`."""
        lows, highs = (steps * self._log_moments + math.log(2 / _TAIL_MASS)) / self._orders
        low = max(0, math.floor(lows.max()))
        high = min(steps * (len(self._masses) - 1), math.ceil(highs.min()))
        size = 1 << max(high - low, 1).bit_length()
        if len(self._spectrum) != size // 2 + 1:
            folded = np.bincount(np.arange(len(self._masses)) % size, self._masses, size)
            self._spectrum = np.fft.rfft(folded)
        powers = np.zeros_like(self._spectrum)
        matters = np.abs(self._spectrum) > _NEGLIGIBLE ** (1 / steps)
        powers[matters] = self._spectrum[matters] ** steps
        masses = np.roll(np.fft.irfft(powers), -low)
        return low, masses[: high - low + 1].clip(min=0)


@lru_cache(maxsize=2)
def _one_step(rate: float, noise: float, width: float) -> tuple[_Distribution, _Distribution]:
    """For removing a member, and for adding one."""
    from scipy.special import log_ndtr, ndtr

    absent, present = math.log1p(-rate), math.log(rate)

    def gaussian_delta(epsilons: Values) -> Values:
        lower = log_ndtr(-0.5 / noise - epsilons * noise)
        return np.asarray(ndtr(0.5 / noise - epsilons * noise) - np.exp(epsilons + lower))

    def grid(low: float, high: float) -> tuple[int, Values]:
        first = math.floor(low / width)
        return first, np.arange(first, math.ceil(high / width) + 1, dtype=np.float64) * width

    def largest_loss(shift: float) -> float:
        return float(np.logaddexp(absent, present + _DEVIATIONS / noise + shift / noise**2))

    first, losses = grid(absent, largest_loss(0.5))
    inner, deltas = losses > absent, -np.expm1(losses.clip(max=0))
    unsampled = losses[inner] + np.log(-np.expm1(absent - losses[inner])) - present
    deltas[inner] = rate * gaussian_delta(unsampled)
    removing = _Distribution(first, width, deltas)

    first, losses = grid(-largest_loss(-0.5), -absent)
    inner, deltas = losses < -absent, np.zeros(len(losses))
    weights = -np.expm1(absent + losses[inner])
    deltas[inner] = weights * gaussian_delta(present + losses[inner] - np.log(weights))
    return removing, _Distribution(first, width, deltas)


def _log_sum(logs: Values) -> float:
    largest = logs.max()
    return float(largest + math.log(np.exp(logs - largest).sum()))
