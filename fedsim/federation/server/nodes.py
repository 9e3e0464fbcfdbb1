"""How the server reaches its nodes."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast, ClientScores, Scores
from fedsim.federation.node.client_states import Snapshot
from fedsim.federation.rounds import Responses


class NodeLostError(RunError):
    """A node went away with its state. The run can go on from its checkpoint."""


class Nodes(ABC):
    training: str
    """How the nodes train, in a few words."""
    are_devices = False
    """Devices keep their state themselves, and an exchange with them is slow. So every round is
    checkpointed, and they evaluate a model while they train on it in the next round."""

    @abstractmethod
    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Responses:
        """With `score`, all nodes also evaluate the model that they are sent."""

    @abstractmethod
    def commit(self) -> None:
        """The last responses count, so the state behind them is final."""

    @abstractmethod
    def score(self, broadcast: Broadcast) -> list[Scores]: ...

    @abstractmethod
    def score_clients(
        self, broadcast: Broadcast, assignment: Assignment, is_new: bool
    ) -> list[ClientScores]:
        """With `is_new`, on the state behind the last responses, which is not yet committed."""

    @abstractmethod
    def changes(self) -> Iterator[Snapshot]:
        """The accepted state of the clients that changed since the last call, piece by piece."""

    @abstractmethod
    def restore(self, pieces: Iterable[Snapshot]) -> None:
        """Forget all state, and take these pieces in turn."""


class RealNodes(Nodes):
    """Nodes that take real time, and so may go on working from one round to the next."""

    @abstractmethod
    def busy(self) -> Integers:
        """The clients whose updates `train_asynchronously` has yet to return."""

    @abstractmethod
    def train_asynchronously(
        self,
        broadcast: Broadcast,
        assignment: Assignment,
        queue: Integers,
        places: int,
        wanted: int,
    ) -> Responses:
        """Start the clients of `queue` in turn, so that so many `places` stay filled, until the
        `wanted` number of updates have arrived from these or earlier rounds.
        """
