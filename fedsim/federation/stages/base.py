"""The interface of a stage, and what passes through one."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.rounds import Responses, RoundResult
from fedsim.federation.server.nodes import Nodes
from fedsim.training.local_training import LocalTraining, Procedure
from fedsim.training.objective import Terms

Gather = Callable[[Broadcast, Assignment], Responses]


@dataclass(frozen=True)
class Descent:
    """One call of `Cohort.descend` or `Cohort.train`."""

    training: LocalTraining
    start: Tensor
    """`[clients, P]`."""
    terms: Terms
    tolerance: Tensor | None
    procedure: Procedure

    @property
    def can_be_replayed(self) -> bool:
        """Whether it is the scenario's own training of the whole model, whatever its terms."""
        procedure, is_whole = self.procedure, self.training.trainer.sharing.is_whole
        is_usual = procedure.part is None and procedure.buffers is None
        return is_whole and is_usual and not procedure.runs_own_code


@dataclass(frozen=True)
class Outgoing:
    """All that a chunk of clients is about to send, with a row for each. The default is nothing."""

    model: Tensor
    """What the server sent, `[P]`."""
    state: dict[str, Tensor]
    """The clients' rows of what the stages declared. They stay on the clients."""
    weights: Integers
    """Each client's weight in the means."""
    send: dict[str, Tensor] = field(default_factory=dict)
    log: dict[str, Tensor] = field(default_factory=dict)
    """The strategy's own numbers."""
    work: dict[str, Tensor] = field(default_factory=dict)
    """The engine's: the counts of work, and the training loss."""
    floats: Tensor | None = None
    """The float buffers after training."""
    integers: Tensor | None = None
    attachments: dict[str, Tensor] = field(default_factory=dict)
    """From stages, such as recorded updates. These have no rows."""
    compressed: dict[str, int] = field(default_factory=dict)
    """A client's bytes, for the entries of `send` that travel in fewer than they take."""


@dataclass(frozen=True)
class TrialRound:
    """What a few steps before round 1 showed of the strategy."""

    model_sized: tuple[str, ...]
    """Its messages that have the model's size and type."""
    withheld_logs: list[str]
    mixes_clients: bool
    """Whether a client's message depends on those that train with it; tried only under privacy."""


class Stage:
    """Each hook is called on the stages in their order, and by default does nothing."""

    occasional_metrics: ClassVar[tuple[str, ...]] = ()
    """The names that it writes in only some rounds, which a strategy's log must not take."""
    needs_single_updates: ClassVar[bool] = False
    """Whether `encode_report` or `receive` reads `Report.singles`."""

    @property
    def needs_true_updates(self) -> str:
        """What of the scenario would be wrong if `receive` replaced an update, if anything."""
        return ""

    def adapted(self, trial: TrialRound) -> "Stage":
        """The stage to run with. It is sent to the nodes, so it must hold no open file."""
        return self

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        return {}

    # The client half.

    def on_node(self) -> "Stage":
        """The stage that one node runs, if it keeps anything of its own."""
        return self

    def answer(self, client: int, question: bytes) -> bytes:
        """A client's answer to `Nodes.ask`. Only the last of the stages is asked."""
        raise NotImplementedError

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        """Stored with the strategy's own, under names that start with "fedsim."."""
        return {}

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        """What the strategy gets in place of `result`, `[clients, P]`, which may be changed.

        This comes before the strategy updates its state, so client and server stay consistent.
        """
        return result

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """What a chunk sends in place of `outgoing`, whose dictionaries may be changed."""
        return outgoing

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        """What a node sends, once it has accumulated its chunks."""
        return report

    # The server half.

    def open(self, folder: Path) -> None:
        """Take up its files in the run folder."""

    def begin_round(self, round: int, clients: Integers) -> None:
        """Before these clients are given their work, and again if the round is repeated."""

    def gather(
        self, inner: Gather, nodes: Nodes, broadcast: Broadcast, assignment: Assignment
    ) -> Responses:
        """Hand out the work by calling `inner`, with any exchanges of its own around that."""
        return inner(broadcast, assignment)

    def decode(self, report: Report, trial: Report, model: Tensor) -> Report:
        """Undo `encode_report` on a device's report, which should then look like `trial`."""
        return report

    def receive(self, responses: Responses, model: Tensor) -> Responses:
        """What the server takes to have arrived."""
        return responses

    def end_round(self, result: RoundResult) -> RoundResult:
        return result

    def summary(self) -> dict[str, Any]:
        """Entries for summary.json."""
        return {}
