"""A few trial steps before round 1, and what they show of the strategy."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers, seeded
from fedsim.federation.cohort import Descent
from fedsim.federation.messages import Report
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.rounds import Outcome, Responses, RoundResult, Schedule
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.state import ServerState
from fedsim.federation.stages.base import (
    ClientHalf,
    Outgoing,
    Site,
    Stage,
    StageTerms,
    TrialRound,
    restrictions_of,
)
from fedsim.federation.stages.privacy.settings import PrivacySettings
from fedsim.training.local_training import LocalTraining

# In one step from a common start, a penalty that ties clients together would not yet show.
_STEPS = 2
_MOST_CLIENTS = 3
_ROUNDING = 1e-4


@dataclass
class _Observer(Stage, ClientHalf):
    """The first of the stages, which sees what the strategy itself does."""

    notes_messages: bool
    """Not after noise on the client, when clients may be mixed freely."""
    steps: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """For each client, its trained model before any noise, and its messages."""
    model_sized: tuple[str, ...] = ()
    logs: set[str] = field(default_factory=set)

    def client_half(self, terms: StageTerms, site: Site) -> ClientHalf:
        return self

    def after_descent(self, descent: Descent, result: Tensor) -> Tensor:
        self._note(descent.training, {f"{descent.training.descents}/": result - descent.start})
        return result

    def encode(self, training: LocalTraining, outgoing: Outgoing) -> Outgoing:
        z, self.logs = outgoing.model, set(outgoing.log)
        self.model_sized = tuple(
            n for n, v in outgoing.send.items() if (v.shape[1:], v.dtype) == (z.shape, z.dtype)
        )
        self._note(training, outgoing.send if self.notes_messages else {})
        return outgoing

    def _note(self, training: LocalTraining, tensors: dict[str, Tensor]) -> None:
        for row, client in enumerate(training.clients.tolist()):
            rows = {
                name: v[row].detach().to(torch.float64, copy=True) for name, v in tensors.items()
            }
            self.steps.setdefault(client, {}).update(rows)


def run_trial_round(setup: NodeSetup, coordinator: Coordinator, initial: ServerState) -> TrialRound:
    privacy = coordinator.plan.sections.get("privacy")
    noise_at = privacy.noise_at if isinstance(privacy, PrivacySettings) else None
    compares = noise_at is not None and not coordinator.plan.on_devices  # a device trains alone
    clients = np.flatnonzero(setup.data.sizes)[: _MOST_CLIENTS if compares else 1]
    data = setup.data.share(clients)
    seen = _Observer(notes_messages=noise_at == "server")
    stages: dict[str, Stage] = {"observer": seen, **setup.stages}
    terms = {"observer": {}, **setup.terms}
    trial = replace(setup, data=data, stages=stages, terms=terms, backend="loop")
    with seeded(0, "rehearsal"):
        steps_per_epoch = np.ceil(data.sizes / setup.settings.batch_sizes(data.sizes))
        epochs, online = _STEPS * compares / steps_per_epoch, np.ones(len(clients), np.bool_)
        if restrictions_of(setup.client_halves()).dp_sgd:  # which allows no further steps
            epochs = np.minimum(epochs, setup.settings.epochs_of(data.sizes))
        schedule = Schedule(initial, setup.settings.lr, clients, epochs, online)
        server = coordinator.calls.view(schedule)
        broadcast, assignment = coordinator.calls.instruct(server, schedule)
        node = Node(trial, torch.device("cpu"))

        def train(rows: Integers) -> Report:
            report = node.train(broadcast, assignment.select(rows))
            node.states.settle(0)
            return report

        report = train(np.arange(len(clients)))
        if coordinator.hides_cohort:  # a strategy that asks who took part is refused now
            result = RoundResult(schedule, Responses([report]), Outcome.UPDATED, initial)
            coordinator.calls.aggregate(server, result)
        together, seen.steps = seen.steps, {}
        for row in range(len(clients)) if len(clients) > 1 else ():
            train(np.array([row]))
    mixes = any(not _agree(alone, together[client]) for client, alone in seen.steps.items())
    withheld = sorted(name for name in seen.logs if name not in report.logs)
    return TrialRound(seen.model_sized, withheld, mixes)


def _agree(one: dict[str, Tensor], other: dict[str, Tensor]) -> bool:
    if {n: v.shape for n, v in one.items()} != {n: v.shape for n, v in other.items()}:
        return False
    pairs = ((one[name].nan_to_num(0, 0, 0), other[name].nan_to_num(0, 0, 0)) for name in one)
    return all((a - b).norm() <= _ROUNDING * a.norm() for a, b in pairs)
