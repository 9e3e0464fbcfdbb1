"""How the server reaches its nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.federation.arrivals import Arrivals, SimulatedArrivals
from fedsim.federation.in_flight import InFlight
from fedsim.federation.messages import Assignment, Broadcast, ClientRows, Scores
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.rounds import Dropped, Responses


class NodeLostError(RunError):
    """A node went away with its state. The run can go on from its checkpoint."""


class QuorumError(RunError):
    """Too few devices answered. Nothing has changed, so the round can be tried again."""

    def __init__(self, message: str, is_passing: bool) -> None:
        """`is_passing` says that all of them are back already."""
        super().__init__(message)
        self.is_passing = is_passing


AnswerCheck = Callable[[int, bytes], bool]


class Nodes(ABC):
    training: str
    """How the nodes train, in a few words."""
    are_devices = False
    """Devices keep their state themselves, and an exchange with them is slow. So every round is
    checkpointed, and they evaluate a model while they train on it in the next round."""

    @abstractmethod
    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        """With `score`, all nodes also evaluate the model that they are sent."""

    def busy(self, in_flight: InFlight) -> Integers:
        """The clients that earlier asynchronous rounds have left at work."""
        return in_flight.clients

    def arrivals(
        self, in_flight: InFlight, broadcast: Broadcast, assignment: Assignment, deadline: float
    ) -> Arrivals:
        """An asynchronous round's alternative to `train`. Real devices keep their own time."""
        trained = self.train(broadcast, assignment, False)
        return SimulatedArrivals(in_flight, trained, assignment.round, deadline)

    @abstractmethod
    def ask(
        self, title: str, questions: dict[int, bytes], quorum: int, is_sound: AnswerCheck
    ) -> tuple[dict[int, bytes], Dropped]:
        """A step of a stage's protocol: each client's `ClientHalf.answer`, and who gave none."""

    def own_metrics(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Further entries for the last round's row of the metrics, and for this round's."""
        return {}, {}

    @abstractmethod
    def commit(self) -> None:
        """The last responses count, so the state behind them is final."""

    @abstractmethod
    def score(self, broadcast: Broadcast) -> list[Scores]: ...

    @abstractmethod
    def score_clients(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> list[ClientRows]:
        """With `is_new`, on the state behind the last responses, which is not yet committed."""

    @abstractmethod
    def client_models(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> dict[str, Tensor]:
        """See `ClientModels`. Real devices do not hand theirs out."""

    @abstractmethod
    def changes(self) -> Iterator[Snapshot]:
        """The accepted state of the clients that changed since the last call, piece by piece."""

    @abstractmethod
    def restore(self, pieces: Iterable[Snapshot]) -> None:
        """Forget all state, and take these pieces in turn."""
