"""Stages: what happens around a strategy on a node, whichever strategy it is."""

from dataclasses import dataclass

from torch import Tensor

from fedsim.training.descent import LocalTraining
from fedsim.training.objective import Terms


@dataclass(frozen=True)
class Descent:
    """One call of `Cohort.descend`."""

    training: LocalTraining
    start: Tensor
    """`[clients, P]`."""
    terms: Terms
    tolerance: Tensor | None


class Stage:
    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        """What the strategy gets in place of `result`, `[clients, P]`, which may be changed.

        This comes before the strategy updates its state, so client and server stay consistent.
        """
        return result

    def before_gradient(self) -> None:
        """Called when the strategy asks for a gradient outside local training."""

    def before_sending(self, training: LocalTraining, send: dict[str, Tensor]) -> dict[str, Tensor]:
        """What leaves the node in place of `send`. May also change what `training` reports."""
        return send
