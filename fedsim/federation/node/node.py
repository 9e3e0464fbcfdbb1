"""A node: hosts any number of clients, with their data and state."""

from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers, borrowed_global_generators, seeded
from fedsim.core.storage.formats import FORMAT
from fedsim.data.augmentation import Augmentation
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import (
    ENGINE_PREFIX,
    Assignment,
    Broadcast,
    Report,
    Scores,
)
from fedsim.federation.node import traffic
from fedsim.federation.node.accumulator import UpdateAccumulator, rows_where
from fedsim.federation.node.client_states import ClientStates
from fedsim.federation.schedulers.clock import CLIENT_SECONDS, simulated_seconds
from fedsim.federation.stages.base import Outgoing, Stage
from fedsim.federation.stages.gate import gate_among
from fedsim.federation.strategy import Strategy, Update
from fedsim.federation.validation import named_tensors, require_kind
from fedsim.training.backends.choice import BackendName, choose_backend, require_gpu_support
from fedsim.training.chunk_threads import ChunkThreads
from fedsim.training.local_training import LocalTraining
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer


@dataclass(frozen=True)
class NodeSetup:
    """All that a node is built from."""

    model: Model
    examples: SampleStore
    backend: BackendName | Literal["auto"]
    settings: ClientSettings
    strategy: Strategy
    stages: tuple[Stage, ...]
    seed: int
    data: ClientData
    state_bytes: int
    """The memory for the clients' state."""
    held_out: dict[str, SampleStore] = field(default_factory=dict)
    """Samples that only this node can evaluate on."""
    format: int = FORMAT
    """That of the run's folder, which decides how the generators are seeded."""
    augmentation: Augmentation | None = None

    def client_state(self) -> dict[str, Tensor]:
        start, _ = self.model.read()
        parts: list[Strategy | Stage] = [self.strategy, *self.stages]
        return {name: value for part in parts for name, value in part.client_state(start).items()}


class Node:
    def __init__(self, setup: NodeSetup, device: torch.device) -> None:
        on_gpu = device.type == "cuda"
        choice = choose_backend(setup.backend, setup.model, setup.examples, setup.settings, on_gpu)
        self.description = f"{choice.name} on {device.type} ({choice.reason})"
        if on_gpu:
            require_gpu_support(setup.model.copy_to(device), setup.examples.to(device))
        data = setup.data.to(device)
        data.samples.start_loading()

        def new_trainer() -> Trainer:
            backend = choice.build(setup.model.copy_to(device), setup.settings)
            return Trainer(backend, data, setup.seed, setup.format > 1, setup.augmentation)

        self._threads = ChunkThreads(new_trainer)
        self.trainer = self._threads.trainer
        self._strategy = setup.strategy
        self._stages = setup.stages
        self._gate = gate_among(setup.stages)
        self._splits = {"train": data.samples, **setup.held_out}
        self.states = ClientStates(setup.client_state(), data.clients, setup.state_bytes)

    def train(self, broadcast: Broadcast, assignment: Assignment) -> Report:
        strategy = self._strategy
        sums = UpdateAccumulator(broadcast.buffers, strategy.single_updates, strategy.own_models)

        def train_chunk(trainer: Trainer, rows: Integers) -> list[Report]:
            parts = rows[:, None] if self._gate.isolates_clients else [rows]
            return [
                self._train_chunk(trainer, broadcast, assignment.select(p), sums) for p in parts
            ]

        with (
            borrowed_global_generators(self.trainer.device),
            self.trainer.backend.process_settings(),
            self._threads.map(train_chunk, self.trainer.chunks(assignment.clients)) as chunks,
        ):
            for chunk in chain.from_iterable(chunks):
                sums.add(chunk)
        report = sums.report()
        for stage in self._stages:
            report = stage.encode_report(report)
        return report

    def _train_chunk(
        self, trainer: Trainer, broadcast: Broadcast, chunk: Assignment, sums: UpdateAccumulator
    ) -> Report:
        device, clients, strategy = trainer.device, chunk.clients, self._strategy
        # Copies, so that a strategy that works in place cannot affect the next chunk.
        received = {name: value.clone() for name, value in broadcast.extras.items()}
        received |= {name: value.to(device) for name, value in chunk.addressed.items()}
        buffers = broadcast.buffers
        if chunk.own_floats is not None:
            buffers = buffers._replace(floats=chunk.own_floats.to(device))
        training = LocalTraining(trainer, clients, chunk.epochs, buffers, chunk.round, chunk.lr)
        state = {name: value.to(device) for name, value in self.states.gather(clients).items()}
        staged = {name: state.pop(name) for name in list(state) if name.startswith(ENGINE_PREFIX)}
        needs_model = False

        def train(cohort: Cohort) -> Update:
            nonlocal needs_model
            z = broadcast.parameters.clone()
            z = traffic.WatchedModel.of(z) if strategy.own_models else z
            update = _checked(strategy.train(cohort, z), len(clients))
            needs_model |= not isinstance(z, traffic.WatchedModel) or z.was_read
            return update

        update = self._gate.train(train, training, state, received, self._stages)

        outgoing = _outgoing(broadcast.parameters, training, update, staged)
        for stage in self._stages:
            outgoing = stage.encode(training, outgoing)
        # From here on the reply is made of `outgoing` alone.
        needs_model |= "model" in outgoing.compressed  # which is coded as a difference from it
        down = traffic.bytes_down(broadcast, chunk, needs_model) * strategy._communicates()
        up = traffic.bytes_up(outgoing) * strategy._communicates()
        ones, late = torch.ones(len(clients), dtype=torch.float64), np.zeros(len(clients), np.bool_)
        work = outgoing.work | {"bytes_down": down * ones, "bytes_up": up * ones}
        if chunk.timing is not None:
            gradients = training.work.step_examples + training.work.full_examples
            work[CLIENT_SECONDS], late = simulated_seconds(chunk.timing, down, gradients, up)
        keep = update.keep | outgoing.state
        report = sums.summed(clients, replace(outgoing, work=work), keep.values(), late)
        good = rows_where(report.accepted)
        self.states.propose(clients[good], {name: rows[good] for name, rows in keep.items()})
        return report

    def score(self, broadcast: Broadcast) -> Scores:
        """The model's totals on all the samples that this node holds."""

        def evaluate() -> Scores:
            return {
                split: self.trainer.backend.score(broadcast.parameters, broadcast.buffers, samples)
                for split, samples in self._splits.items()
            }

        with seeded(self.trainer.seed, "client evaluation", device=self.trainer.device):
            return self._gate.scores(evaluate)

    def roster(self) -> tuple[Integers, Integers, str]:
        """Its clients, their numbers of samples, and how it trains."""
        data = self.trainer.data
        return data.clients, data.sizes, self._gate.description(self.description)


def _checked(update: Update, clients: int) -> Update:
    require_kind(update, Update, "train")
    parts = {part: named_tensors(v, f"Update.{part}", clients) for part, v in vars(update).items()}
    for name, values in parts["log"].items():
        if values.shape.numel() != clients:
            raise ValueError(
                f"Update.log['{name}'] must hold one number a client, and has the shape "
                f"{list(values.shape)}"
            )
    return Update(**parts)


def _outgoing(
    model: Tensor, training: LocalTraining, update: Update, state: dict[str, Tensor]
) -> Outgoing:
    work = training.work
    counts = {
        "local_epochs": work.steps / training.plan.steps_per_epoch,
        "local_steps": work.steps,
        "gradient_evaluations": work.step_examples + work.full_examples,
        "criterion_evaluations": work.full_examples,
    }
    logs = {name: torch.from_numpy(np.asarray(v, np.float64)) for name, v in counts.items()}
    logs["local_loss"] = work.loss_sum.cpu() / logs["local_steps"]
    buffers = training.trainer.model.layout.join_buffers(training.buffers, (len(training.clients),))
    return Outgoing(
        model,
        state,
        training.sizes,
        update.send,
        update.log,
        logs,
        buffers.floats,
        buffers.integers,
        training.attachments,
    )
