"""A node: hosts any number of clients, with their data and state."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, borrowed_global_generators, seeded
from fedsim.data.samples import SampleStore
from fedsim.federation.cohort import Cohort
from fedsim.federation.messages import (
    Assignment,
    Broadcast,
    ClientScores,
    Report,
    Scores,
    joined_scores,
)
from fedsim.federation.node import traffic
from fedsim.federation.node.accumulator import UpdateAccumulator, rows_where
from fedsim.federation.node.chunk import Chunk
from fedsim.federation.node.client_states import ClientStates
from fedsim.federation.node.personal_scores import personal_scores
from fedsim.federation.node.setup import NodeSetup
from fedsim.federation.schedulers.clock import CLIENT_SECONDS, simulated_seconds
from fedsim.federation.stages.base import Outgoing
from fedsim.federation.stages.gate import gate_among
from fedsim.federation.strategy import Update
from fedsim.federation.strategy_kinds import AsyncStrategy, SelectingStrategy
from fedsim.federation.validation import named_tensors, require_kind
from fedsim.training.backends.choice import (
    BackendChoice,
    choose_backend,
    choose_offloaded_backend,
    obstacle_to_own_loss,
    require_gpu_support,
)
from fedsim.training.backends.private.choice import choose_private_backend
from fedsim.training.backends.private.independence import require_independent_samples
from fedsim.training.chunk_threads import ChunkThreads
from fedsim.training.model import Model
from fedsim.training.process import deterministic_kernels
from fedsim.training.settings import ClientSettings
from fedsim.training.trainer import Trainer

_Result = TypeVar("_Result")


def backend_for(setup: NodeSetup, device: torch.device) -> BackendChoice:
    """The trials run on the device that will train."""
    dp_sgd = gate_among(setup.stages).dp_sgd
    if device.type not in ("cpu", "cuda"):
        if dp_sgd is not None or setup.backend not in ("auto", "loop"):
            raise InputError(
                f'runtime.device: "{device.type}" runs only the plain loop, without DP-SGD. Set '
                'runtime.device = "cpu".'
            )
        return choose_offloaded_backend(setup.model, setup.examples, device)
    if dp_sgd is not None:
        require_independent_samples(setup.model, setup.examples)
    given = _tried_on(device, setup)
    with deterministic_kernels(device):
        if device.type == "cuda":
            require_gpu_support(*given)
        if dp_sgd is not None:
            return choose_private_backend(setup.backend, *given, dp_sgd)
        return choose_backend(setup.backend, *given)


def _tried_on(device: torch.device, setup: NodeSetup) -> tuple[Model, SampleStore, ClientSettings]:
    if device.type == "cpu":
        return setup.model, setup.examples, setup.settings
    return setup.model.copy_to(device), setup.examples.to(device), setup.settings


class Node:
    def __init__(self, setup: NodeSetup, device: torch.device) -> None:
        self._gate, choice = gate_among(setup.stages), backend_for(setup, device)
        self.description = f"{choice.name} on {device.type} ({choice.reason})"
        device = device if device.type == "cuda" else torch.device("cpu")
        data = setup.data.to(device)
        data.samples.start_loading()
        obstacle = cache(lambda: obstacle_to_own_loss(choice, *_tried_on(device, setup)))
        options = setup.seed, setup.format > 1, setup.augmentation, setup.sharing, obstacle

        def new_trainer() -> Trainer:
            return Trainer(
                choice.build(setup.model.copy_to(device), setup.settings), data, *options
            )

        self._threads = ChunkThreads(new_trainer)
        self.trainer = self._threads.trainer
        self._strategy = setup.strategy
        self._stages = tuple(stage.on_node() for stage in setup.stages)
        self._splits = {"train": data.samples, **setup.held_out}
        self.states = ClientStates(setup.client_state(), data.clients, setup.state_bytes)

    def train(self, broadcast: Broadcast, assignment: Assignment) -> Report:
        strategy = self._strategy
        singles = strategy.single_updates or any(s.needs_single_updates for s in self._stages)
        own_floats = strategy.own_models or isinstance(strategy, AsyncStrategy)
        sums = UpdateAccumulator(broadcast.buffers, singles or assignment.is_poll, own_floats)
        work = self._poll_chunk if assignment.is_poll else self._train_chunk
        self._map(partial(work, broadcast, sums), assignment, sums.add)
        report = sums.report()
        for stage in self._stages:
            report = stage.encode_report(report, broadcast)
        return report

    def answer(self, questions: dict[int, bytes]) -> dict[int, bytes]:
        return {client: self._stages[-1].answer(client, text) for client, text in questions.items()}

    def score(self, broadcast: Broadcast) -> Scores:
        """The model's totals on all the samples that this node holds."""

        def evaluate() -> Scores:
            model = self.trainer.sharing.whole_model(broadcast.parameters, broadcast.buffers)
            return {s: self.trainer.backend.score(*model, own) for s, own in self._splits.items()}

        with seeded(self.trainer.seed, "client evaluation", device=self.trainer.device):
            return self._gate.scores(evaluate)

    def score_clients(self, broadcast: Broadcast, assignment: Assignment) -> ClientScores:
        """Each client's totals on its own samples, under the model that serves it."""

        def score(trainer: Trainer, own: Assignment) -> ClientScores:
            stored = self.states.gather(own.clients)
            chunk = Chunk.of(trainer, broadcast, own, stored, "personal batches")
            return personal_scores(self._strategy, chunk, broadcast.parameters.clone())

        def evaluate() -> ClientScores:
            parts: list[ClientScores] = []
            self._map(score, assignment, parts.append)
            return joined_scores(parts)

        return self._gate.scores(evaluate)

    def roster(self) -> tuple[Integers, Integers, str]:
        """Its clients, their numbers of samples, and how it trains."""
        data = self.trainer.data
        return data.clients, data.sizes, self._gate.description(self.description)

    def _map(
        self,
        work: Callable[[Trainer, Assignment], _Result],
        assignment: Assignment,
        take: Callable[[_Result], None],
    ) -> None:
        """Work on the chunks side by side, and take their results in order."""

        def on_chunk(trainer: Trainer, rows: Integers) -> list[_Result]:
            parts = rows[:, None] if self._gate.isolates_clients else [rows]
            return [work(trainer, assignment.select(part)) for part in parts]

        with (
            borrowed_global_generators(self.trainer.device),
            deterministic_kernels(self.trainer.device),
            self.trainer.backend.process_settings(),
            self._threads.map(on_chunk, self.trainer.chunks(assignment.clients)) as chunks,
        ):
            for results in chunks:
                for result in results:
                    take(result)

    def _train_chunk(
        self, broadcast: Broadcast, sums: UpdateAccumulator, trainer: Trainer, own: Assignment
    ) -> Report:
        chunk = Chunk.of(trainer, broadcast, own, self.states.gather(own.clients))
        strategy, needs_model = self._strategy, False

        def train(cohort: Cohort) -> Update:
            nonlocal needs_model
            z = broadcast.parameters.clone()
            z = traffic.WatchedModel.of(z) if strategy.own_models else z
            update = _checked(strategy.train(cohort, z), len(own.clients))
            needs_model |= not isinstance(z, traffic.WatchedModel) or z.was_read
            return update

        update = self._gate.train(train, chunk.training, chunk.state, chunk.received, self._stages)

        outgoing = chunk.outgoing(broadcast.parameters, update)
        for stage in self._stages:
            outgoing = stage.encode(chunk.training, outgoing)
        # From here on the reply is made of `outgoing` alone.
        needs_model |= "model" in outgoing.compressed  # which is coded as a difference from it
        down, keep = traffic.bytes_down(broadcast, own, needs_model), update.keep | outgoing.state
        report = self._summed(sums, own, outgoing, down, keep)
        good = rows_where(report.accepted)
        self.states.propose(own.clients[good], {name: rows[good] for name, rows in keep.items()})
        return report

    def _poll_chunk(
        self, broadcast: Broadcast, sums: UpdateAccumulator, trainer: Trainer, own: Assignment
    ) -> Report:
        if not (isinstance(self._strategy, SelectingStrategy) and self._gate.passes_polls):
            raise InputError(
                "strategy.name: these clients answer no poll. Choose another strategy."
            )
        chunk = Chunk.of(trainer, broadcast, own, self.states.gather(own.clients), "poll batches")
        cohort = Cohort(chunk.training, chunk.state, chunk.received)
        answers = self._strategy.poll(cohort, broadcast.parameters.clone())
        update = Update(named_tensors(answers, "poll", len(cohort)))
        outgoing = replace(chunk.outgoing(broadcast.parameters, update), floats=None, integers=None)
        return self._summed(sums, own, outgoing, traffic.bytes_down(broadcast, own, True), {})

    def _summed(
        self,
        sums: UpdateAccumulator,
        own: Assignment,
        outgoing: Outgoing,
        down: int,
        keep: dict[str, Tensor],
    ) -> Report:
        """With the clients' bytes and simulated times."""
        clients, communicates = own.clients, self._strategy._communicates()
        down, up = down * communicates, traffic.bytes_up(outgoing) * communicates
        ones, late = torch.ones(len(clients), dtype=torch.float64), np.zeros(len(clients), np.bool_)
        work = outgoing.work | {"bytes_down": down * ones, "bytes_up": up * ones}
        if own.timing is not None:
            gradients = work["gradient_evaluations"]
            work[CLIENT_SECONDS], late = simulated_seconds(own.timing, down, gradients, up)
        return sums.summed(clients, replace(outgoing, work=work), keep.values(), late)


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
