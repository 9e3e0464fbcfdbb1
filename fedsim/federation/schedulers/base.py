"""The interface of a scheduler."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from fedsim.core.randomness import Integers
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.server.state import ServerState


class Scheduler(ABC):
    occasional_metrics: ClassVar[tuple[str, ...]] = ()
    """The names that it writes in only some rounds, which a strategy's log must not take."""

    @abstractmethod
    def schedule(self, state: ServerState) -> Schedule:
        """The round after `state`."""

    @abstractmethod
    def participants(self, round: int) -> Integers:
        """The clients that will be asked to train in a round, known before the run."""

    @abstractmethod
    def judge(self, schedule: Schedule, responses: Responses) -> Outcome:
        """Whether the server updates its model on these responses."""

    def metrics(self, result: RoundResult) -> dict[str, Any]:
        return {}

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        return {}


@dataclass(frozen=True)
class SchedulerWrapper(Scheduler):
    """Changes some of another scheduler's decisions, so that kinds of scheduler combine."""

    inner: Scheduler

    def schedule(self, state: ServerState) -> Schedule:
        return self.inner.schedule(state)

    def participants(self, round: int) -> Integers:
        return self.inner.participants(round)

    def judge(self, schedule: Schedule, responses: Responses) -> Outcome:
        return self.inner.judge(schedule, responses)
