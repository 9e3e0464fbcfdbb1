"""Kinds of strategy that take over more of a round. A class may derive from several.

They are classes of their own, so that their hooks cannot clash with names in a plain `Strategy`.
"""

from abc import abstractmethod
from typing import ClassVar

from pydantic import PositiveInt
from torch import Tensor

from fedsim.federation.cohort import Cohort
from fedsim.federation.strategy import Server, Strategy, Tensors
from fedsim.training.model import Model
from fedsim.training.parts import Part, names_in
from fedsim.training.sharing import Sharing


class PartialStrategy(Strategy):
    """A method that shares only part of the model.

    The rest is in no message, and in none of the vectors that the strategy gets: P counts the
    shared parameters alone.
    """

    def kept_part(self) -> Part:
        """What each client keeps, with its buffers. Every descent goes on training it."""
        return Part()

    def frozen_part(self) -> Part:
        """The parameters that stay at their initial values, the same on all clients."""
        return Part()


class PersonalStrategy(Strategy):
    """A method under which a client is served by another model than the server's."""

    has_global_model: ClassVar[bool] = True
    """Whether the server's model means anything by itself, and so is evaluated too."""

    @abstractmethod
    def personal_model(self, cohort: Cohort, z: Tensor) -> Tensor | tuple[Tensor, Tensor]:
        """The parameters that serve each client, or those and their buffers.

        An evaluation calls this for all clients, with their state and what `broadcast` and
        `address` give. It may train: that has a random stream of its own, and is discarded.
        """


class SelectingStrategy(Strategy):
    """A method whose server chooses each round's cohort, after a poll if it wants one."""

    def candidates(self, server: Server) -> Tensor | None:
        """Which of `server.clients`, here all that have samples, to poll. None is no poll."""
        return None

    def poll(self, cohort: Cohort, z: Tensor) -> Tensors:
        """The candidates' answers, with a row for each. Their state does not change."""
        return {}

    @abstractmethod
    def select(self, server: Server, answers: Tensors) -> Tensor:
        """Which of `server.clients` train.

        After a poll those are the candidates that answered, and `answers` has a row for each.
        """


class AsyncStrategy(Strategy):
    """A method whose server does not wait for a cohort.

    `server.clients_per_round` clients train at once, each from the model that it last downloaded.
    A round is one call of `aggregate`, on the next updates to arrive; `Replies.staleness` says how
    old they are. A client trains at most once on each version of the model.
    """

    buffer_size: PositiveInt = 1
    """How many updates the server collects for a step (K)."""

    single_updates = True


def sharing_of(strategy: Strategy, model: Model) -> Sharing:
    if not isinstance(strategy, PartialStrategy):
        return Sharing(model)
    kept, frozen = strategy.kept_part(), strategy.frozen_part()
    return Sharing(model, names_in(kept, model), names_in(frozen, model))
