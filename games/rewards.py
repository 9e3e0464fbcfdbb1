"""Choosing the reward factor that the server offers."""

from collections.abc import Callable
from typing import Literal, get_args

from fedsim.core.errors import InputError, suggest

from .game import Equilibrium, Game

RewardName = Literal["activation", "below-jump", "jump", "above-jump", "saturation"]
RECOMMENDED: RewardName = "above-jump"

# Far enough from the jump that a reward factor rounded to six digits stays on its side.
_MARGIN = 1e-4
_BISECTIONS = 45


def reward_factor(game: Game, reward: float | str) -> float:
    """A number as it is, or the factor that a name stands for."""
    if not isinstance(reward, str):
        return reward
    activation, jump, saturation = game.thresholds
    factors = activation, jump * (1 - _MARGIN), jump, jump * (1 + _MARGIN), saturation
    named = dict(zip(get_args(RewardName), factors, strict=True))
    if reward not in named:
        raise InputError(f"--reward: '{reward}' is no number and no name. {suggest(reward, named)}")
    return named[reward]


def least_reward_for(game: Game, target: float) -> float:
    """The least reward factor whose equilibrium has a mean effort of `target` or more."""
    most = float(game.shares @ game.max_effort)
    if not target <= most * (1 + 1e-12):
        raise InputError(
            f"--target-effort: no reward buys a mean effort above {most:.6g}. Lower it."
        )
    if game.solve(0).mean_effort >= target:
        return 0.0
    return _boundary(game, lambda found: found.mean_effort >= target)[1]


def best_reward_within(game: Game, budget: float) -> float:
    """The least reward factor that buys the most effort for a total payment within `budget`."""
    if not budget >= 0:
        raise InputError("--budget: it cannot be negative. Give the most to pay in a round.")
    largest = _boundary(game, lambda found: found.payments.sum() > budget)[0]
    return largest if largest > game.thresholds.activation else 0.0


def _boundary(game: Game, is_past: Callable[[Equilibrium], bool]) -> tuple[float, float]:
    """Factors just before and just past the point from which `is_past` holds, up to saturation."""
    if game.jump_interval is not None:
        below, above = (reward_factor(game, name) for name in ("below-jump", "above-jump"))
        if is_past(game.solve(above)) and not is_past(game.solve(below)):
            return below, above
    low, high = 0.0, game.thresholds.saturation
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (low, middle) if is_past(game.solve(middle)) else (middle, high)
    return low, high
