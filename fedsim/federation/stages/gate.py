"""The gate: the one stage that decides what leaves a client, and what a strategy sees of it."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from torch import Tensor

from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import Report
from fedsim.federation.replies import Replies
from fedsim.federation.rounds import Outcome
from fedsim.federation.stages.base import Stage
from fedsim.federation.strategy import Federation, Server, Tensors, Update
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.layout import Buffers
from fedsim.training.local_training import LocalTraining

Totals = TypeVar("Totals")


class Gate(Stage):
    """This one is open: it is that of a run without `[privacy]`.

    A node builds its replies only from what its gate returns. The stages after the gate may
    recode an `Outgoing`, but add nothing to it from the clients' data.
    """

    # The client half, beside `Stage.encode`.

    @property
    def isolates_clients(self) -> bool:
        """Whether the strategy must train one client at a time."""
        return False

    @property
    def dp_sgd(self) -> DPSGD | None:
        """The mechanism under which all local training must run, if there is one."""
        return None

    def train(
        self,
        train: Callable[[Cohort], Update],
        training: LocalTraining,
        state: Tensors,
        received: Tensors,
        stages: Sequence[Stage],
    ) -> Update:
        """Run the strategy's `train` on a cohort made of the other arguments."""
        return train(Cohort(training, state, received, stages))

    @property
    def passes_polls(self) -> bool:
        return True

    def scores(self, evaluate: Callable[[], dict[str, Totals]]) -> dict[str, Totals]:
        return evaluate()

    def description(self, text: str) -> str:
        """A node's words on how it trains, which may quote an error."""
        return text

    # The server half.

    def federation(self, federation: Federation) -> Federation:
        return federation

    def server(self, server: Server) -> Server:
        """What `Strategy.broadcast` and `Strategy.aggregate` get."""
        return server

    def address(self, address: Callable[[Server], Tensors], server: Server) -> Tensors:
        return address(server)

    def replies(self, reports: list[Report], federation: Federation, round: int) -> Replies:
        return Replies(reports, federation.total_samples)

    def buffers(self, merged: Buffers, parameters: Tensor, round: int) -> Buffers:
        """Those of the published model, which has these parameters."""
        return merged

    @property
    def hides_cohort(self) -> bool:
        """Whether the metrics must leave out all that shows how many took part."""
        return False

    def overrule(self, outcome: Outcome) -> Outcome:
        """The round's outcome, given the scheduler's."""
        return outcome


def gate_among(stages: Sequence[Stage]) -> Gate:
    return next((stage for stage in stages if isinstance(stage, Gate)), Gate())
