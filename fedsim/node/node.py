"""A node: hosts any number of clients, with their data and state."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsim.data.samples import ClientData, Samples
from fedsim.federation.clock import timed
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import OWN_BUFFERS, PACES, Assignment, Broadcast, Report, Scores
from fedsim.federation.stage import Outgoing, Stage
from fedsim.federation.strategy import Strategy, Update
from fedsim.node.client_states import ClientStates
from fedsim.node.tally import Count, Tally
from fedsim.randomness import Integers, borrowed_global_generators
from fedsim.training.backends.choice import (
    BackendName,
    build_backend,
    choose_backend,
    require_gpu_support,
)
from fedsim.training.crew import Crew
from fedsim.training.descent import LocalTraining
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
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
    state_bytes: int
    """The memory for the clients' state."""
    held_out: dict[str, Samples] = field(default_factory=dict)
    """Samples that only this node can evaluate on."""

    def client_state(self) -> dict[str, Tensor]:
        start, _ = self.model.layout.read(self.model.module)
        parts: list[Strategy | Stage] = [self.strategy, *self.stages]
        return {name: value for part in parts for name, value in part.client_state(start).items()}


class Node:
    def __init__(self, setup: NodeSetup, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        name, reason = choose_backend(setup.backend, setup.model, setup.examples, on_gpu)
        self.description = f"{name} on {device.type} ({reason})"
        if on_gpu:
            require_gpu_support(setup.model.copy_to(device), setup.examples.to(device))
        data = setup.data.to(device)

        def new_trainer() -> Trainer:
            model = setup.model.copy_to(device)
            backend = build_backend(name, model, setup.examples.to(device))
            return Trainer(model, backend, data, setup.settings, setup.seed)

        self._crew = Crew(new_trainer)
        self.trainer = self._crew.trainer
        self._strategy = setup.strategy
        self._stages = setup.stages
        self._splits = {"train": data.samples, **setup.held_out}
        self.states = ClientStates(setup.client_state(), data.clients, setup.state_bytes)

    def train(self, broadcast: Broadcast, assignment: Assignment) -> Report:
        tally = Tally(broadcast.buffers, self._strategy.single_updates)

        def train_chunk(trainer: Trainer, rows: Integers) -> Count:
            return self._train_chunk(trainer, broadcast, assignment.select(rows), tally)

        with (
            borrowed_global_generators(self.trainer.device),
            self.trainer.backend.settings(),
            self._crew.doing(train_chunk, self.trainer.chunks(assignment.clients)) as counts,
        ):
            for count in counts:
                tally.add(count)
        report = tally.report()
        for stage in self._stages:
            report = stage.before_replying(report)
        return report

    def _train_chunk(
        self, trainer: Trainer, broadcast: Broadcast, chunk: Assignment, tally: Tally
    ) -> Count:
        device, clients = trainer.device, chunk.clients
        # Copies, so that a strategy that works in place cannot affect the next chunk.
        received = {name: value.clone() for name, value in broadcast.extras.items()}
        received |= {name: value.to(device) for name, value in chunk.addressed.items()}
        paces = received.pop(PACES, None)
        floats = received.pop(OWN_BUFFERS, broadcast.buffers.floats)
        buffers = broadcast.buffers._replace(floats=floats)
        training = LocalTraining(trainer, clients, chunk.epochs, buffers, chunk.round, chunk.lr)
        state = {name: value.to(device) for name, value in self.states.gather(clients).items()}
        staged = {name: state.pop(name) for name in list(state) if name.startswith("fedsim.")}
        cohort = Cohort(training, state, received, self._stages)

        update = self._strategy.train(cohort, broadcast.parameters.clone())

        _require_rows(update, len(clients))
        outgoing = Outgoing(broadcast.parameters, dict(update.send), staged)
        for stage in self._stages:
            stage.before_sending(training, outgoing)
        logs = _work_done(training, _traffic(broadcast, chunk, outgoing))
        logs |= {} if paces is None else timed(paces, logs)
        buffers = trainer.model.layout.join_buffers(training.buffers, (len(clients),))
        own = {OWN_BUFFERS: buffers.floats.to(device)} if OWN_BUFFERS in chunk.addressed else {}
        update = Update(outgoing.send | own, update.keep | outgoing.state, logs | update.log)
        in_time = np.ones(len(clients), np.bool_) if paces is None else ~logs["late"].numpy()
        count = tally.count(training, update, buffers, in_time)
        self.states.propose(clients[count.good], {n: v[count.good] for n, v in update.keep.items()})
        return count

    def score(self, broadcast: Broadcast) -> Scores:
        """The model's totals on all the samples that this node holds."""
        with borrowed_global_generators(self.trainer.device):
            return {
                split: self.trainer.model.score(broadcast.parameters, broadcast.buffers, samples)
                for split, samples in self._splits.items()
            }


def _require_rows(update: Update, clients: int) -> None:
    for part, tensors in vars(update).items():
        for name, rows in tensors.items():
            if not isinstance(rows, Tensor) or rows.shape[:1] != (clients,):
                raise ValueError(f"Update.{part}['{name}'] must be a tensor with a row a client")


def _traffic(broadcast: Broadcast, chunk: Assignment, outgoing: Outgoing) -> dict[str, int]:
    """One client's bytes of tensors, as if it had a connection of its own."""

    def row_bytes(tensors: Iterable[Tensor]) -> int:
        return sum(rows.shape[1:].numel() * rows.dtype.itemsize for rows in tensors)

    buffers = sum(flat.nbytes for flat in broadcast.buffers)
    shared = sum(value.nbytes for value in (broadcast.parameters, *broadcast.extras.values()))
    own = row_bytes(rows for name, rows in chunk.addressed.items() if name != PACES)
    plain = row_bytes(rows for n, rows in outgoing.send.items() if n not in outgoing.compressed)
    sent = plain + sum(outgoing.compressed.values())
    return {"bytes_down": shared + own + buffers, "bytes_up": sent + buffers}


def _work_done(training: LocalTraining, traffic: dict[str, int]) -> dict[str, Tensor]:
    work = training.work
    counts = {
        "local_epochs": work.steps / training.plan.steps_per_epoch,
        "local_steps": work.steps,
        "gradient_evaluations": work.step_examples + work.full_examples,
        "criterion_evaluations": work.full_examples,
        **{name: np.full(len(work.steps), size) for name, size in traffic.items()},
    }
    logs = {name: torch.from_numpy(np.asarray(v, np.float64)) for name, v in counts.items()}
    return logs | {"local_loss": work.loss_sum.cpu() / logs["local_steps"]}
