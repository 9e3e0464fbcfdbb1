"""The game, its thresholds and its exact equilibria."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.core.errors import InputError

Values = NDArray[np.float64]

ZERO_EFFORT = "with a minimum of zero, doing nothing could be a second equilibrium"
_AT_THE_JUMP = 1e-11
_ROOT_TOLERANCE = {"xtol": 1e-300, "rtol": 1e-15, "maxiter": 500}


class Thresholds(NamedTuple):
    activation: float
    """Below this reward factor everyone gives the least."""
    jump: float
    """The server's best choice lies just above this."""
    saturation: float
    """Above this reward factor everyone gives the most."""


@dataclass(frozen=True)
class Equilibrium:
    reward: float
    efforts: Values
    mean_effort: float
    """The mean effort, weighted by the clients' data."""
    interval: tuple[float, float] | None = None
    """At the jump, the range of mean efforts that are all equilibria. `efforts` are the least."""

    @property
    def unique(self) -> bool:
        return self.interval is None

    @property
    def payments(self) -> Values:
        return self.reward * self.mean_effort * self.efforts


class Game:
    """Clients choose efforts s_i within their bounds, and are paid by everyone's effort.

    With data shares rho_i, the reward factor lambda and S = sum_j rho_j s_j:

        payoff     P_i = lambda S s_i - cost_i s_i^2
        potential  P   = sum_i rho_i (lambda rho_i / 2 - cost_i) s_i^2 + lambda S^2 / 2

    When client i alone moves, P changes by rho_i times the change in P_i.

    Liu, Wang and Zuazua, "Nonlinear Equilibrium Transitions in a Potential Game Model for Federated
    Learning", Physica D (2026) 135288; arXiv 2411.11793.
    """

    def __init__(
        self, samples: ArrayLike, cost: ArrayLike, min_effort: ArrayLike, max_effort: ArrayLike
    ) -> None:
        """Each argument has a number for each client, or one for all."""
        columns = [
            np.atleast_1d(np.array(v, float)) for v in (samples, cost, min_effort, max_effort)
        ]
        if len({column.shape for column in columns} - {(1,)}) > 1 or columns[0].ndim > 1:
            raise InputError("A game needs as many samples, costs and bounds as it has clients.")
        sizes, self.cost, self.min_effort, self.max_effort = np.broadcast_arrays(*columns)
        rules = {
            "finite numbers": all(np.isfinite(column).all() for column in columns),
            "samples that are not negative, and not all zero": (sizes >= 0).all() and sizes.any(),
            "costs above zero": (self.cost > 0).all(),
            f"minimum efforts above zero: {ZERO_EFFORT}": (self.min_effort > 0).all(),
            "maximum efforts of at least the minimum": (self.max_effort >= self.min_effort).all(),
        }
        if broken := [rule for rule, holds in rules.items() if not holds]:
            raise InputError(f"A game needs {broken[0]}.")
        self.shares: Values = sizes / sizes.sum()

    def __len__(self) -> int:
        return len(self.shares)

    def payoffs(self, efforts: Values, reward: float) -> Values:
        return np.asarray((reward * self._mean(efforts) - self.cost * efforts) * efforts)

    def potential(self, efforts: Values, reward: float) -> float:
        own = self._mean((reward * self.shares / 2 - self.cost) * efforts**2)
        return own + reward * self._mean(efforts) ** 2 / 2

    def nash_gap(self, efforts: Values, reward: float) -> float:
        """The largest gain that any one client could still make."""
        price = reward * (self._mean(efforts) - self.shares * efforts)
        curvature = self.cost - reward * self.shares
        peak = np.divide(price, 2 * curvature, out=np.full(len(self), np.inf), where=curvature > 0)
        best = np.clip(peak, self.min_effort, self.max_effort)
        return max(0.0, float(((best - efforts) * (price - curvature * (best + efforts))).max()))

    @cached_property
    def thresholds(self) -> Thresholds:
        from scipy.optimize import brentq

        def leaving(bounds: Values) -> Values:
            return np.asarray(2 * self.cost * bounds / (self._mean(bounds) + self.shares * bounds))

        def excess(reward: float) -> float:
            return self._mean(reward / (2 * self.cost - reward * self.shares)) - 1

        top = 1 / float((self.shares / self.cost).max())
        jump = top if excess(top) <= 0 else brentq(excess, 0, top, **_ROOT_TOLERANCE)
        return Thresholds(
            float(leaving(self.min_effort).min()), jump, float(leaving(self.max_effort).max())
        )

    @cached_property
    def jump_interval(self) -> tuple[float, float] | None:
        """The mean efforts between which the equilibrium jumps; None if it rises without one."""
        slopes = self._slopes(self.thresholds.jump)
        paid = self.shares > 0  # a client without data has no say in the mean
        low, high = (self.min_effort / slopes)[paid].max(), (self.max_effort / slopes)[paid].min()
        return (float(low), float(high)) if low < high * (1 - _AT_THE_JUMP) else None

    def solve(self, reward: float) -> Equilibrium:
        """The equilibrium s_i = clip(k_i S), with k_i = lambda / (2 cost_i - lambda rho_i).

        sum_i rho_i s_i / S never rises with S, so S is the root of one monotone equation.
        """
        from scipy.optimize import brentq

        if not 0 <= reward < np.inf:
            raise InputError(
                f"A reward factor must be finite and not negative, and this is {reward}."
            )
        slopes = self._slopes(reward)

        def efforts(mean: float) -> Values:
            return np.clip(slopes * mean, self.min_effort, self.max_effort)

        def excess(mean: float) -> float:
            return self._mean(efforts(mean)) / mean - 1

        at_jump = abs(reward / self.thresholds.jump - 1) <= _AT_THE_JUMP
        interval = self.jump_interval if at_jump else None
        low, high = self._mean(self.min_effort), self._mean(self.max_effort)
        if interval is not None:
            mean = interval[0]
        elif excess(low) <= 0 or excess(high) >= 0:
            mean = low if excess(low) <= 0 else high
        else:
            mean = brentq(excess, low, high, **_ROOT_TOLERANCE)
        return Equilibrium(reward, efforts(mean), self._mean(efforts(mean)), interval)

    def best_response_dynamics(
        self,
        reward: float,
        start: Values | None = None,
        sweeps: int = 100,
        tolerance: float = 1e-12,
    ) -> tuple[Values, list[dict[str, float]]]:
        """Let the clients respond in turn, from `start` or their minimums.

        Returns the efforts, and the potential, Nash gap and mean effort before and after each
        sweep. It stops once no effort moves by more than `tolerance`, which near the jump takes
        very many sweeps.
        """
        efforts = np.array(self.min_effort if start is None else start, float)
        columns = self.shares, self.cost - reward * self.shares, self.min_effort, self.max_effort
        clients, trace = np.column_stack(columns).tolist(), [self._measure(efforts, reward)]
        for _ in range(sweeps):
            mean, moved = self._mean(efforts), []
            for (share, curvature, least, most), own in zip(clients, efforts.tolist(), strict=True):
                others = mean - share * own
                peak = reward * others / (2 * curvature) if curvature > 0 else most
                moved.append(min(max(peak, least), most))
                mean = others + share * moved[-1]
            change, efforts = np.abs(efforts - moved).max(), np.array(moved)
            trace.append(self._measure(efforts, reward))
            if change <= tolerance:
                break
        return efforts, trace

    def _measure(self, efforts: Values, reward: float) -> dict[str, float]:
        return {
            "potential": self.potential(efforts, reward),
            "nash_gap": self.nash_gap(efforts, reward),
            "mean_effort": self._mean(efforts),
        }

    def _mean(self, values: Values) -> float:
        return float((self.shares * values).sum())

    def _slopes(self, reward: float) -> Values:
        """k_i; infinite where a client's payoff is convex, so that it always gives the most."""
        concave = self.cost * (1 + _AT_THE_JUMP) >= reward * self.shares
        room = 2 * self.cost - reward * self.shares
        return np.where(concave, reward / np.where(concave, room, 1), np.inf)
