"""Local training of one chunk of clients."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers, hashed, seed_generator
from fedsim.training.layout import Buffers
from fedsim.training.local_run import LocalProblem, LocalRun, Work
from fedsim.training.objective import Terms
from fedsim.training.trainer import Trainer


class LocalTraining:
    """One round of some clients. The counts of work add up over its calls."""

    def __init__(
        self,
        trainer: Trainer,
        clients: Integers,
        epochs: NDArray[np.float64],
        buffers: Buffers,
        round: int,
        lr: float,
    ) -> None:
        self.trainer = trainer
        self.clients = clients
        self.round = round
        self.lr = lr
        self._layout = trainer.model.layout
        _, self.sizes = trainer.data.locate(clients)
        self.buffers = self._layout.stack_buffers(buffers, len(clients))
        """As the round's first descent leaves them. A later one has buffers of its own."""
        self.work = Work.none_yet(len(clients), trainer.device)
        self.descents = 0
        widths = trainer.settings.batch_sizes(self.sizes)
        per_epoch = -(-self.sizes // widths)
        self.plan = LocalRun(
            batcher=trainer.batcher,
            clients=clients,
            sizes=self.sizes,
            lr=lr,
            width=int(widths.max()),
            steps_per_epoch=per_epoch,
            steps=np.maximum(1, np.floor(epochs * per_epoch + 0.5)).astype(int),
            batch_seeds=self._batch_seeds(),
            full_pass_seeds=hashed(trainer.seed, "full pass", round, clients),
            wide_seeds=trainer.wide_seeds,
            work=self.work,
        )
        self.attachments: dict[str, Tensor] = {}
        """What stages send to the server beside the strategy's message."""
        self._epochs = epochs
        self._sent_buffers = buffers

    def initial_buffers(self, rows: Integers) -> Buffers:
        """The buffers with which these clients began the round, a row for each."""
        return Buffers(*(flat.expand(len(self.clients), -1)[rows] for flat in self._sent_buffers))

    def again(self, trainer: Trainer, rows: Integers) -> "LocalTraining":
        """The round afresh for some clients: the same batches, on another trainer's data."""
        clients, buffers = self.clients[rows], self.initial_buffers(rows)
        return LocalTraining(trainer, clients, self._epochs[rows], buffers, self.round, self.lr)

    def descend(self, start: Tensor, terms: Terms, tolerance: Tensor | None) -> Tensor:
        """Train from `start`; see `Cohort.descend`."""
        run, buffers = self.plan, self.buffers
        if self.descents:
            run = replace(run, batch_seeds=self._batch_seeds())
            buffers = self._layout.stack_buffers(self._sent_buffers, len(self.clients))
        self.descents += 1
        problem = LocalProblem(self._on_device(start), buffers, terms, tolerance)
        return self.trainer.backend.descend(run, problem)

    def gradient(self, at: Tensor) -> Tensor:
        """Each client's gradient on all its data; see `Cohort.gradient`."""
        problem = LocalProblem(self._on_device(at), self.buffers)
        return self.trainer.backend.gradient(self.plan, problem)

    def normal(self, purpose: str) -> Tensor:
        """Standard normal `[clients, P]`; a client's row does not depend on who else trains."""
        return self._random(purpose, Tensor.normal_)

    def uniform(self, purpose: str) -> Tensor:
        return self._random(purpose, Tensor.uniform_)

    def _random(self, purpose: str, fill: Callable[..., Tensor]) -> Tensor:
        size, generator = self._layout.parameters.size, torch.Generator()
        rows = torch.empty(len(self.clients), size, dtype=self._layout.dtype)
        seeds = hashed(self.trainer.seed, purpose, self.round, self.clients)
        for row, seed in zip(rows, seeds.tolist(), strict=True):
            fill(row, generator=seed_generator(generator, seed, self.trainer.wide_seeds))
        return rows.to(self.trainer.device)

    def _batch_seeds(self) -> NDArray[np.uint64]:
        return hashed(self.trainer.seed, "batches", self.round, self.clients, self.descents)

    def _on_device(self, parameters: Tensor) -> Tensor:
        return parameters.to(self.trainer.device, self._layout.dtype)
