"""The loop with its module on an accelerator, while all else stays on the CPU.

This serves Apple's GPU, which lacks the float64 that the engine sums in.
"""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fedsim.core.randomness import hashed
from fedsim.data.samples import Collated
from fedsim.training.backends.loop.backend import Client, LoopBackend
from fedsim.training.batch_loss import Runner
from fedsim.training.batches import ClientBatch
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


class OffloadedBackend(LoopBackend):
    shares_cores = False

    def __init__(self, model: Model, settings: ClientSettings, accelerator: torch.device) -> None:
        super().__init__(model, settings)
        self._there = model.copy_to(accelerator)

    def client(self, run: LocalRun, problem: LocalProblem, row: int) -> Client:
        return _OffloadedClient(self, self._there, run, problem, row)

    @cached_property
    def reference(self) -> Model:
        return self.model.copy_to(self._there.device)


class _OffloadedClient(Client):
    def _backward(self, batch: ClientBatch, share: float = 1.0) -> Tensor:
        device = self.model.device
        if device.type == "mps" and self.model.traits.draws_random_numbers:
            torch.mps.manual_seed(int(hashed(0, "module", batch.seed)[0]))
        return super()._backward(batch, share).cpu()

    def _runner(self, model: Model) -> Runner:
        """Samples go there only now, so that a strategy's own loss sees the CPU's tensors alone."""

        def loss(inputs: Any, targets: Tensor) -> Tensor:
            samples = Collated(inputs, targets).map(lambda values: values.to(model.device))
            found: Tensor = model.with_loss(*samples)
            return found.cpu()

        return Runner(model, loss)

    def _gradient(self) -> Tensor:
        return super()._gradient().cpu()
