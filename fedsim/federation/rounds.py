"""The typed values that a round passes along: its schedule, the responses, and its result."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, StrEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.in_flight import InFlight
from fedsim.federation.messages import Report, Scores
from fedsim.federation.server.state import ServerState


@dataclass(frozen=True)
class Schedule:
    """Who trains in a round, from which model and for how long. Arrays follow `cohort`."""

    start: ServerState
    lr: float
    cohort: Integers
    epochs: NDArray[np.float64]
    online: NDArray[np.bool_]
    evaluates: bool = False
    timing: Tensor | None = None
    """Each client's simulated rates and deadline; see `Clock.timed`."""
    poll: "Responses | None" = None
    """The answers by which the cohort was chosen. Their work counts in the round's."""

    @property
    def round(self) -> int:
        return self.start.round + 1


class DropReason(StrEnum):
    OFFLINE = "offline"
    LATE = "late"
    LOST = "lost"
    REVOKED = "revoked"
    REFUSED = "refused"
    REPEATED = "repeated"
    MISSHAPEN = "misshapen"
    NOT_FINITE = "not finite"


Dropped = dict[DropReason, list[int]]


@dataclass(frozen=True)
class Responses:
    reports: list[Report]
    """In a fixed order, so that sums do not depend on who was first."""
    dropped: Dropped = field(default_factory=dict)
    """The real devices from which no usable reply came."""
    scores: list[Scores] = field(default_factory=list)
    """Of the model that was sent, where devices evaluate it while they train."""
    in_flight: InFlight = field(default_factory=InFlight)
    """What is still on its way."""
    verdict: "Outcome | None" = None
    """A stage's, in place of the scheduler's."""
    share: float = 1.0
    """Their share of all the clients at work. The server's buffers move so far toward theirs."""

    @cached_property
    def accepted(self) -> Integers:
        return self._clients(lambda report: report.accepted)

    @cached_property
    def late(self) -> Integers:
        """On the simulated clock."""
        return self._clients(lambda report: report.late)

    @cached_property
    def rejected(self) -> Integers:
        """Those whose update was not finite."""
        return self._clients(lambda report: ~(report.accepted | report.late))

    @property
    def attachments(self) -> dict[str, Tensor]:
        return {name: v for report in self.reports for name, v in report.attachments.items()}

    def _clients(self, chosen: Callable[[Report], NDArray[np.bool_]]) -> Integers:
        parts = (report.clients[chosen(report)] for report in self.reports)
        return np.sort(np.concatenate([np.empty(0, np.int64), *parts]))


class Outcome(Enum):
    UPDATED = "the server updated its model"
    VOID = "too few updates were accepted"
    NO_FINITE_UPDATE = "no client's update was finite"
    MODEL_NOT_FINITE = "the new model was not finite"
    LOSS_NOT_FINITE = "the new model's loss was not finite"

    @property
    def is_divergence(self) -> bool:
        return self not in (Outcome.UPDATED, Outcome.VOID)


@dataclass(frozen=True)
class RoundResult:
    schedule: Schedule
    responses: Responses
    outcome: Outcome
    state: ServerState
    """After the round. It is not to be kept if the outcome is a divergence."""
    strategy_log: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, Any] = field(default_factory=dict)
    """What the evaluation and the stages measured. Nothing in a round reads them."""
