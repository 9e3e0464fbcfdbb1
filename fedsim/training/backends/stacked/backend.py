"""What the batched back ends share: all clients' tensors in one stack, stepping side by side."""

from abc import abstractmethod
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from fedsim.training.backends.base import Backend
from fedsim.training.backends.stacked.executor import StackedExecutor
from fedsim.training.backends.stacked.gradients import Gradient
from fedsim.training.batches import Batch
from fedsim.training.descent import drive
from fedsim.training.local_run import LocalProblem, LocalRun


class StackedBackend(Backend):
    @abstractmethod
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """Each client's mean loss on its batch, and that loss's gradient for each weight.

        Every tensor has a leading client axis. `buffers` are updated in place.
        """

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        executor, rows = StackedExecutor(self, run, problem), np.arange(len(run.clients))
        drive(executor, run, problem, rows, self.stopping_test_gives_step(run))
        return executor.result

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        return StackedExecutor(self, run, problem).gradient()
