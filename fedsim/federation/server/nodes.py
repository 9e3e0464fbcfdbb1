"""The server's line to its nodes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from fedsim.core.errors import RunError
from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast, Report, Scores
from fedsim.federation.node.client_states import Snapshot


class NodeLostError(RunError):
    """A node went away with its state. The run can go on from its checkpoint."""


@dataclass(frozen=True)
class Answers:
    reports: list[Report]
    """In a fixed order, so that sums do not depend on who was first."""
    dropped: dict[str, list[int]] = field(default_factory=dict)
    """For each reason, the clients from which no usable reply came."""
    scores: list[Scores] = field(default_factory=list)


class Nodes(ABC):
    training: str
    """How the nodes train, in a few words."""
    are_devices = False
    """Devices keep their state themselves, and an exchange with them is slow. So every round is
    checkpointed, and they evaluate a model while they train on it in the next round."""
    before_resending: Callable[[Integers], None] | None = None
    """Told of clients that are about to be given a round's work for a second time."""

    @abstractmethod
    def train(self, broadcast: Broadcast, assignment: Assignment, score: bool) -> Answers:
        """With `score`, all nodes also evaluate the model that they are sent."""

    @abstractmethod
    def accept(self) -> None:
        """The last answers count, so the state behind them is final."""

    @abstractmethod
    def score(self, broadcast: Broadcast) -> list[Scores]: ...

    @abstractmethod
    def changes(self) -> Iterator[Snapshot]:
        """The accepted state of the clients that changed since the last call, piece by piece."""

    @abstractmethod
    def restore(self, pieces: Iterable[Snapshot]) -> None:
        """Forget all state, and take these pieces in turn."""
