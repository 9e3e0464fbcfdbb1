"""Scheduling each client's local epochs by a rule, such as an incentive game's."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsim.core.options import Options
from fedsim.core.randomness import Integers
from fedsim.federation.rounds import RoundResult, Schedule
from fedsim.federation.schedulers.base import SchedulerWrapper
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState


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


@dataclass(frozen=True)
class EffortScheduler(SchedulerWrapper):
    efforts: Efforts

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        schedule = self.inner.schedule(state, nodes)
        return replace(schedule, epochs=self.efforts.epochs(schedule.round, schedule.cohort))

    def metrics(self, result: RoundResult) -> dict[str, Any]:
        in_time = np.union1d(result.responses.accepted, result.responses.rejected)
        return self.inner.metrics(result) | self.efforts.metrics(result.schedule.round, in_time)

    def notes(self) -> dict[str, str]:
        return self.inner.notes() | self.efforts.notes()
