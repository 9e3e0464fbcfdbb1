"""How a plug-in section decides each client's local epochs."""

from abc import ABC, abstractmethod

import numpy as np
from numpy.typing import NDArray

from fedsim.core.options import Options
from fedsim.core.randomness import Integers


class Efforts(ABC):
    """A function of the round alone, so that it needs no checkpoint."""

    @abstractmethod
    def epochs(self, round: int, clients: Integers) -> NDArray[np.float64]: ...

    @abstractmethod
    def metrics(self, round: int, clients: Integers) -> dict[str, float]:
        """Figures for the round, given the clients that trained in it."""

    @abstractmethod
    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""


class EffortRule(Options):
    @abstractmethod
    def plan(self, sizes: Integers, seed: int) -> Efforts: ...
