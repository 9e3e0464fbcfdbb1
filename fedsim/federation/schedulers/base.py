"""The interface of a scheduler."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.state import ServerState


class Scheduler(ABC):
    def occasional_metrics(self) -> tuple[str, ...]:
        """The names that it writes in only some rounds, which a strategy's log must not take."""
        return ()

    @abstractmethod
    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        """The round after `state`. It may ask the nodes, but must change nothing on them."""

    @abstractmethod
    def participants(self, round: int) -> Integers | None:
        """The clients that will be asked to train in a round, if that is known before the run."""

    def gather(
        self, schedule: Schedule, nodes: Nodes, broadcast: Broadcast, own: Assignment, score: bool
    ) -> Responses:
        """Hand out the work, and return the responses that the round takes; see `Nodes.train`."""
        return nodes.train(broadcast, own, score)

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

    def schedule(self, state: ServerState, nodes: Nodes) -> Schedule:
        return self.inner.schedule(state, nodes)

    def participants(self, round: int) -> Integers | None:
        return self.inner.participants(round)

    def gather(
        self, schedule: Schedule, nodes: Nodes, broadcast: Broadcast, own: Assignment, score: bool
    ) -> Responses:
        return self.inner.gather(schedule, nodes, broadcast, own, score)

    def judge(self, schedule: Schedule, responses: Responses) -> Outcome:
        return self.inner.judge(schedule, responses)

    def occasional_metrics(self) -> tuple[str, ...]:
        return self.inner.occasional_metrics()

    def metrics(self, result: RoundResult) -> dict[str, Any]:
        return self.inner.metrics(result)

    def notes(self) -> dict[str, str]:
        return self.inner.notes()
