"""Stages: what happens to a client's model between its training and its strategy."""

from abc import ABC, abstractmethod

from torch import Tensor

from fedsim.training.descent import LocalTraining


class Stage(ABC):
    """Acts before the strategy updates its state, so that client and server stay consistent."""

    @abstractmethod
    def alter(self, training: LocalTraining, start: Tensor, result: Tensor) -> Tensor:
        """What the strategy gets in place of `result`, `[clients, P]`, which may be changed."""
