"""The loop with its module on an accelerator, while all else stays on the CPU.

This serves Apple's GPU, which lacks the float64 that the engine sums in.
"""

import torch
from torch import Tensor

from fedsim.core.randomness import hashed
from fedsim.training.backends.loop.backend import Client, LoopBackend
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
        if problem.loss is not None or problem.rule is not None:  # they hold tensors of the CPU
            return super().client(run, problem, row)
        return _OffloadedClient(self, self._there, run, problem, row)


class _OffloadedClient(Client):
    def _backward(self, batch: ClientBatch, share: float = 1.0) -> Tensor:
        device = self.model.device
        if device.type == "mps" and self.model.traits.draws_random_numbers:
            torch.mps.manual_seed(int(hashed(0, "module", batch.seed)[0]))
        samples = batch.samples.map(lambda values: values.to(device))
        return super()._backward(batch._replace(samples=samples), share).cpu()

    def _gradient(self) -> Tensor:
        return super()._gradient().cpu()
