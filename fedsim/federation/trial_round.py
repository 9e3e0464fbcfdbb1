"""A few trial steps before round 1, and what they show of the strategy."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedsim.core.noise import FRESH_NOISE
from fedsim.core.randomness import Integers, seeded
from fedsim.federation.messages import Report
from fedsim.federation.node.node import Node
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.rounds import Schedule
from fedsim.federation.server.coordinator import Coordinator
from fedsim.federation.server.state import ServerState
from fedsim.federation.stages.base import Descent, Outgoing, Stage, TrialRound
from fedsim.federation.stages.privacy.gate import PrivacyGate
from fedsim.training.local_training import LocalTraining

# In one step from a common start, a penalty that ties clients together would not yet show.
_STEPS = 2
_MOST_CLIENTS = 3
_ROUNDING = 1e-4


@dataclass
class _Observer(Stage):
    """The first of the stages, which sees what the strategy itself does."""

    notes_messages: bool
    """Not after noise on the client, when clients may be mixed freely."""
    steps: dict[int, dict[str, Tensor]] = field(default_factory=dict)
    """For each client, its trained model before any noise, and its messages."""
    model_sized: tuple[str, ...] = ()
    logs: set[str] = field(default_factory=set)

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
    gate = coordinator.gate
    mechanism = gate.mechanism if isinstance(gate, PrivacyGate) else None
    # A real device trains alone.
    compares = mechanism is not None and mechanism.source != FRESH_NOISE
    clients = np.flatnonzero(setup.data.sizes)[: _MOST_CLIENTS if compares else 1]
    data = setup.data.share(clients)
    seen = _Observer(notes_messages=mechanism is not None and not mechanism.on_client)
    trial = replace(setup, data=data, stages=(seen, *setup.stages), backend="loop")
    with seeded(0, "rehearsal"):
        steps_per_epoch = np.ceil(data.sizes / setup.settings.batch_sizes(data.sizes))
        epochs, online = _STEPS * compares / steps_per_epoch, np.ones(len(clients), np.bool_)
        if gate.dp_sgd is not None:  # which allows no more steps than the scenario gives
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
        if isinstance(gate, PrivacyGate) and gate.secret_cohort:
            replies = gate.replies([report], coordinator.federation, server.round)
            coordinator.calls.aggregate(server, replies, initial)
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
