"""The `[incentive]` section: equilibrium efforts as the clients' local epochs."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, NonNegativeFloat, field_validator

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, generator
from fedsim.data.tables.numbers import DecimalMark
from fedsim.federation.schedulers.efforts import EffortRule, Efforts

from .client_tables import TERMS, read_clients
from .game import ZERO_EFFORT, Equilibrium, Game, Values
from .rewards import RECOMMENDED, RewardName, reward_factor

_Range = float | Annotated[list[float], Field(min_length=2, max_length=2)]
_Reward = NonNegativeFloat | RewardName


class Incentive(EffortRule):
    """Clients train for their equilibrium effort in the game, in place of `client.epochs`.

    The game is among all clients, with their real shares of the data. Only the cohort works and is
    paid. It is off unless the section is present.
    """

    reward: _Reward | Annotated[list[_Reward], Field(min_length=1)] = RECOMMENDED
    """The reward factor or its name; or a list of them by round, which repeats."""
    cost: _Range = [1.0, 2.0]
    """Each client's cost coefficient: a number, or a range to draw from."""
    min_effort: _Range = 1.0
    """Each client's fewest epochs: a number, or a range to draw from."""
    max_effort: _Range = [20.0, 30.0]
    """Each client's most epochs: a number, or a range to draw from."""
    redraw: bool = False
    """Draw from the ranges again in every round."""
    whole_epochs: bool = False
    """Clients round their efforts up to whole epochs, as the game's authors do. They are still paid
    for the equilibrium's."""
    path: Path | None = None
    """In place of the ranges, a CSV with `cost`, `min_effort` and `max_effort`, a row a client.
    With a `round` column it has such rows for each round, and repeats."""
    decimal: DecimalMark | None = None
    """That file's decimal mark, if it cannot be detected."""

    @field_validator(*TERMS)
    @classmethod
    def _positive_and_ordered(cls, value: float | list[float]) -> float | list[float]:
        low, high = _ends(value)
        if not 0 < low <= high:
            raise ValueError(f"give a number above zero, or [low, high]; {ZERO_EFFORT}")
        return value

    def unused_options(self) -> dict[str, str]:
        if self.path is not None:
            return dict.fromkeys((*TERMS, "redraw"), "the clients' terms come from incentive.path")
        unused = {"decimal": "without incentive.path no file is read"}
        if all(low == high for low, high in (_ends(getattr(self, term)) for term in TERMS)):
            unused["redraw"] = "no term is a range to draw from"
        return unused

    def plan(self, sizes: Integers, seed: int) -> "EquilibriumEfforts":
        if self.path is None:
            if _ends(self.min_effort)[1] > _ends(self.max_effort)[0]:
                raise InputError("incentive.max_effort: it could fall below min_effort. Raise it.")
            return EquilibriumEfforts(self, sizes, seed, [])
        how_to_set_decimal = 'Set incentive.decimal = "." or ",".'
        games = read_clients(self.path, TERMS, self.decimal, how_to_set_decimal, are_numbered=True)
        tables = [clients.columns for clients in games]
        if wrong := [len(table["cost"]) for table in tables if len(table["cost"]) != len(sizes)]:
            raise InputError(
                f"incentive.path: {self.path} has {wrong[0]:,} rows for {len(sizes):,} clients. "
                "Give a row for each client."
            )
        return EquilibriumEfforts(self, sizes, seed, tables)


def _ends(value: float | list[float]) -> tuple[float, float]:
    return (value[0], value[1]) if isinstance(value, list) else (value, value)


@dataclass
class EquilibriumEfforts(Efforts):
    incentive: Incentive
    sizes: Integers
    seed: int
    tables: list[dict[str, Values]]
    _last: dict[object, tuple[Game, Equilibrium]] = field(default_factory=dict)

    def outcome(self, round: int) -> tuple[Game, Equilibrium]:
        """Payoffs add up over the rounds, so each round is a game of its own."""
        reward = self.incentive.reward
        offer = reward[(round - 1) % len(reward)] if isinstance(reward, list) else reward
        draw = (
            (round - 1) % len(self.tables) if self.tables else (round - 1) * self.incentive.redraw
        )
        if (draw, offer) not in self._last:
            game = Game(self.sizes, **(self.tables[draw] if self.tables else self._drawn(draw)))
            self._last = {(draw, offer): (game, game.solve(reward_factor(game, offer)))}
        return self._last[draw, offer]

    def epochs(self, round: int, clients: Integers) -> Values:
        efforts = self.outcome(round)[1].efforts[clients]
        # At a threshold, an effort at its bound may exceed that by a rounding error.
        return np.ceil(efforts - 1e-9) if self.incentive.whole_epochs else efforts

    def metrics(self, round: int, clients: Integers) -> dict[str, float]:
        game, found = self.outcome(round)
        return {
            "reward": found.reward,
            "mean_effort": found.mean_effort,
            "payment": float(found.payments[clients].sum()),
            "losing_clients": int((game.payoffs(found.efforts, found.reward)[clients] < 0).sum()),
        }

    def notes(self) -> dict[str, str]:
        game, found = self.outcome(1)
        activation, jump, saturation = game.thresholds
        smooth = "" if game.jump_interval else " (effort rises through it without a jump)"
        return {
            "incentive": f"reward factor {found.reward:.6g} buys a mean effort of "
            f"{found.mean_effort:.4g} epochs in round 1",
            "thresholds": f"activation {activation:.6g}, jump {jump:.6g}{smooth}, "
            f"saturation {saturation:.6g}",
        }

    def _drawn(self, draw: int) -> dict[str, Values]:
        ranges = {name: _ends(getattr(self.incentive, name)) for name in TERMS}
        return {
            name: np.asarray(generator(self.seed, name, draw).uniform(*ends, len(self.sizes)))
            for name, ends in ranges.items()
        }
