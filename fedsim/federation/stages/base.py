"""A stage: something that happens to updates between local training and the strategy's server.

A `Stage` is plain settings, from which the server and each node build their own half. Simulated
nodes and real devices build theirs by the same call, so a stage runs on both. A client's update
passes the client halves in the stages' order, and the server halves in the opposite order.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.federation.cohort import Cohort, Descent
from fedsim.federation.messages import Assignment, Broadcast, Report
from fedsim.federation.plan import Plan
from fedsim.federation.rounds import Responses, RoundResult, Schedule
from fedsim.federation.schedulers.base import Scheduler
from fedsim.federation.server.evaluator import Evaluator
from fedsim.federation.server.nodes import Nodes
from fedsim.federation.server.strategy_calls import StrategyCalls
from fedsim.federation.strategy import Update
from fedsim.training.backends.private.mechanism import DPSGD
from fedsim.training.layout import Layout
from fedsim.training.local_training import LocalTraining
from fedsim.training.noise import NoiseSource

StageTerms = dict[str, Any]
"""What a server half tells its client halves before round 1: tensors, and values of JSON."""
Exchange = Callable[[Broadcast, Assignment], Responses]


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
    """The engine's numbers: the counts of work, and the training loss."""
    floats: Tensor | None = None
    """The float buffers after training."""
    integers: Tensor | None = None
    attachments: dict[str, Tensor] = field(default_factory=dict)
    """From stages, such as recorded updates. These have no rows."""
    compressed: dict[str, int] = field(default_factory=dict)
    """A client's bytes, for the entries of `send` that travel in fewer than they take."""


@dataclass(frozen=True)
class Restrictions:
    """What a stage asks of a node beside its training replies. The default asks nothing."""

    dp_sgd: DPSGD | None = None
    """The mechanism under which all local training must run."""
    isolates_clients: bool = False
    """Whether the strategy must train one client at a time."""
    answers_polls: bool = True
    gives_scores: bool = True
    describes_training: bool = True
    """A node's words on how it trains may quote an error, and so its data."""


@dataclass(frozen=True)
class Site:
    """Where a client half runs."""

    layout: Layout
    """Of the shared part of the model."""
    seed: int
    population: int
    noise: NoiseSource
    evaluates: bool
    """Whether the node is asked for metrics on its samples."""
    device_folder: Path | None = None
    """Where a real device keeps this run's files. A simulated node has none."""
    min_cohort: int = 2
    """The fewest updates in a secure sum that its owner accepts."""
    may_record_samples: bool = True

    @property
    def is_real(self) -> bool:
        """A real device must not believe the server's terms, which its owner has not seen."""
        return self.device_folder is not None


class ClientHalf:
    """By default each hook does nothing. Several threads may call them at once."""

    restrictions = Restrictions()
    needs_single_updates = False
    """Whether `encode_report` or the server half reads `Report.singles`."""

    def client_state(self, start: Tensor) -> dict[str, Tensor]:
        """Stored with the strategy's own state, under names that start with "fedsim."."""
        return {}

    def train(self, inner: Callable[[Cohort], Update], cohort: Cohort) -> Update:
        """Run the strategy's `train` by calling `inner`."""
        return inner(cohort)

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        """What the strategy gets in place of `result`, `[clients, P]`, which may be changed.

        This comes before the strategy updates its state, so client and server stay consistent.
        """
        return result

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        """What a chunk sends in place of `outgoing`, whose dictionaries may be changed."""
        return outgoing

    def encode_report(self, report: Report, broadcast: Broadcast) -> Report:
        """What a node sends, once it has added up its chunks."""
        return report

    def answer(self, client: int, question: bytes) -> bytes | None:
        """A client's answer to `Nodes.ask`, if this stage has a protocol."""
        return None


@dataclass(frozen=True)
class TrialRound:
    """What a few steps before round 1 showed of the strategy."""

    model_sized: tuple[str, ...]
    """Its messages that have the model's size and type."""
    withheld_logs: list[str]
    mixes_clients: bool
    """Whether a client's message depends on those that train with it; tried only under privacy."""


class ServerHalf:
    """By default each hook does nothing."""

    occasional_metrics: ClassVar[tuple[str, ...]] = ()
    """The names that it writes in only some rounds, which a strategy's log must not take."""
    hides_cohort = False
    """Whether the metrics must leave out all that shows how many clients took part."""

    # Before and after the rounds.

    def terms(self, trial: TrialRound | None) -> StageTerms:
        """Asked first for the trial round, and then again with what that showed."""
        return {}

    def notes(self) -> dict[str, str]:
        """Lines for the start-up summary."""
        return {}

    def open(self, folder: Path) -> None:
        """Take up its files in the run folder."""

    def summary(self) -> dict[str, Any]:
        """Entries for summary.json."""
        return {}

    # In a round.

    def strategy_calls(self, usual: StrategyCalls) -> StrategyCalls:
        """What calls the strategy on the server, and so decides what it sees."""
        return usual

    def exchange(
        self,
        inner: Exchange,
        schedule: Schedule,
        nodes: Nodes,
        broadcast: Broadcast,
        assignment: Assignment,
    ) -> Responses:
        """Hand out the work by calling `inner`, and return what counts as having arrived.

        A round that is repeated calls this again.
        """
        return inner(broadcast, assignment)

    def decode(self, report: Report, trial: Report, model: Tensor) -> Report:
        """Undo `encode_report` on a real device's report, which should then look like `trial`."""
        return report

    def end_round(self, result: RoundResult) -> RoundResult:
        return result


class Stage(ABC):
    """It is sent to simulated nodes, and a device builds it anew from the scenario's sections."""

    @abstractmethod
    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf: ...

    def server_half(self, plan: Plan, scheduler: Scheduler, evaluator: Evaluator) -> ServerHalf:
        """Raise `InputError` if the stage cannot run under this plan."""
        return ServerHalf()


def restrictions_of(halves: Sequence[ClientHalf]) -> Restrictions:
    """The strictest of each."""
    asked = [half.restrictions for half in halves]
    mechanisms = [each.dp_sgd for each in asked if each.dp_sgd is not None]
    if len(mechanisms) > 1:
        raise InputError("privacy: two stages each bring DP-SGD. Remove one of their sections.")
    return Restrictions(
        dp_sgd=mechanisms[0] if mechanisms else None,
        isolates_clients=any(each.isolates_clients for each in asked),
        answers_polls=all(each.answers_polls for each in asked),
        gives_scores=all(each.gives_scores for each in asked),
        describes_training=all(each.describes_training for each in asked),
    )
