"""A node: hosts any number of clients, with their data and state."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsim.data.samples import ClientData, Samples
from fedsim.federation.client_states import ClientStates
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import OWN_BUFFERS, Assignment, Broadcast, Report, Scores
from fedsim.federation.strategy import Strategy, Update
from fedsim.federation.tally import Tally
from fedsim.randomness import borrowed_global_generators
from fedsim.training.backends.choice import BackendName, build_backend, choose_backend
from fedsim.training.descent import LocalTraining
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.stage import Stage
from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class NodeSetup:
    """All that a node is built from."""

    model: Model
    examples: Samples
    backend: BackendName | Literal["auto"]
    settings: ClientSettings
    strategy: Strategy
    stages: tuple[Stage, ...]
    seed: int
    data: ClientData
    held_out: dict[str, Samples] = field(default_factory=dict)
    """Samples that only this node can evaluate on."""


class Node:
    def __init__(self, setup: NodeSetup, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        name, reason = choose_backend(setup.backend, setup.model, setup.examples, on_gpu)
        self.description = f"{name} on {device.type} ({reason})"
        model = setup.model.copy_to(device)
        backend = build_backend(name, model, setup.examples.inputs.dim() - 1)
        self.trainer = Trainer(model, backend, setup.data.to(device), setup.settings, setup.seed)
        self._strategy = setup.strategy
        self._stages = setup.stages
        self._splits = {"train": self.trainer.data.samples, **setup.held_out}
        start, _ = setup.model.layout.read(setup.model.module)
        self.states = ClientStates(setup.strategy.client_state(start))

    def train(self, broadcast: Broadcast, assignment: Assignment) -> Report:
        tally = Tally(broadcast.buffers, self._strategy.single_updates)
        with borrowed_global_generators(self.trainer.device):
            for rows in self.trainer.chunks(assignment.clients):
                self._train_chunk(broadcast, assignment.select(rows), tally)
        return tally.report()

    def _train_chunk(self, broadcast: Broadcast, chunk: Assignment, tally: Tally) -> None:
        device, clients = self.trainer.device, chunk.clients
        # Copies, so that a strategy that works in place cannot affect the next chunk.
        received = {name: value.clone() for name, value in broadcast.extras.items()}
        received |= {name: value.to(device) for name, value in chunk.addressed.items()}
        floats = received.pop(OWN_BUFFERS, broadcast.buffers.floats)
        buffers = broadcast.buffers._replace(floats=floats)
        training = LocalTraining(
            self.trainer, clients, chunk.epochs, buffers, chunk.round, chunk.lr
        )
        state = {name: value.to(device) for name, value in self.states.gather(clients).items()}
        cohort = Cohort(training, state, received, self._stages)

        update = self._strategy.train(cohort, broadcast.parameters.clone())

        send = update.send
        for stage in self._stages:
            send = stage.before_sending(training, send)
        tally.attachments |= training.attachments
        buffers = self.trainer.model.layout.join_buffers(training.buffers, (len(clients),))
        own = {OWN_BUFFERS: buffers.floats.to(device)} if OWN_BUFFERS in chunk.addressed else {}
        update = Update(send | own, update.keep, _work_done(training) | update.log)
        good = tally.add(clients, training.reported_sizes, update, buffers)
        kept = {name: value[good] for name, value in update.keep.items()}
        self.states.propose(clients[good], kept)

    def score(self, broadcast: Broadcast) -> Scores:
        """The model's totals on all the samples that this node holds."""
        with borrowed_global_generators(self.trainer.device):
            return {
                split: self.trainer.model.score(broadcast.parameters, broadcast.buffers, samples)
                for split, samples in self._splits.items()
            }


def _work_done(training: LocalTraining) -> dict[str, Tensor]:
    work = training.work
    counts = {
        "local_epochs": work.steps / training.steps_per_epoch,
        "local_steps": work.steps,
        "gradient_evaluations": work.step_examples + work.full_examples,
        "criterion_evaluations": work.full_examples,
    }
    logs = {name: torch.from_numpy(np.asarray(v, np.float64)) for name, v in counts.items()}
    return logs | {"local_loss": work.loss_sum.cpu() / logs["local_steps"]}
