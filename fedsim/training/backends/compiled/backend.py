"""Local training by compiled kernels: each thread takes one client at a time, in its own cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.data.samples import ClientData, Request, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.chains import Link
from fedsim.training.backends.compiled.executor import CompiledExecutor
from fedsim.training.backends.compiled.layers import takes
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.machine import Machine
from fedsim.training.backends.compiled.summed import Summed, TrainedCohort
from fedsim.training.descent import drive
from fedsim.training.layout import Buffers
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Classification, Regression

# A large cohort is added up in at least so many sums, which threads work on side by side, of
# between so many clients each.
_SUMS, _CLIENTS_IN_A_SUM = 12, (4, 32)
_MOST_OUTPUTS = 2**22


def can_compile(chain: list[Link], model: Model) -> bool:
    if model.layout.dtype not in (torch.float32, torch.float64):
        return False
    return type(model.task) in (Classification, Regression) and all(map(takes, _body(chain, model)))


def _body(chain: list[Link], model: Model) -> list[Link]:
    """Less a last `LogSoftmax`, which changes nothing in the cross-entropy."""
    last = chain[-1].layer
    is_idle = type(last) is nn.LogSoftmax and last.dim in (1, -1)
    return chain[:-1] if is_idle and isinstance(model.task, Classification) else chain


class CompiledBackend(Backend):
    def __init__(
        self,
        model: Model,
        settings: ClientSettings,
        chain: list[Link],
        target: Target | None = None,
    ) -> None:
        super().__init__(model, settings)
        self._chain = chain
        body = _body(chain, model)
        self._takes_logarithms = len(body) < len(chain)
        self._machine_for = cache(
            partial(Machine, body, model, settings, target or Target.of_host())
        )
        """For the parameters that are trained."""
        self._machine = self._machine_for(None)
        self._rows_are_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs hold addresses, so a copy is built anew, for the processor where it arrives."""
        return type(self), (self.model, self.settings, self._chain)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        is_one_job = run.batcher.is_resident and (run.steps <= run.steps_per_epoch).all()
        is_bare = problem.start.dim() == 1 and problem.terms.linear is None
        is_bare &= problem.tolerance is None and problem.terms.penalty is None
        is_bare &= problem.rule is None and bool(run.steps.all())
        if is_one_job and is_bare and len(run.clients) >= _CLIENTS_IN_A_SUM[0] * _SUMS:
            return self._summed(run, problem)
        executor = CompiledExecutor(self._machine_for(problem.trained), self.settings, run, problem)
        rows = np.arange(len(run.clients))
        drive(executor, run, problem, rows, self.stopping_test_gives_step(run))
        return executor.weights()

    def _summed(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        """Whether the rows are kept changes no result: training again gives the same bits."""
        start = problem.start.detach().clone()  # the strategy may change its own meanwhile
        machine = self._machine_for(problem.trained)
        own = CompiledExecutor(machine, self.settings, run, replace(problem, start=start))
        groups = max(_SUMS, len(run.clients) // _CLIENTS_IN_A_SUM[1])
        change, losses, kept = own.sum_of_changes(groups, self._rows_are_read)
        run.count_steps(np.arange(len(run.clients)), run.steps)
        run.work.loss_sum.add_(losses)
        self._rows_are_read = False

        def parameters(takes: bool) -> Tensor:
            nonlocal kept
            self._rows_are_read = True
            rows = own.sum_of_changes(groups, True)[2] if kept is None else kept
            assert rows is not None
            kept = None if takes else rows
            return rows

        return Summed.of(TrainedCohort(start, run.sizes, change, parameters))

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        return CompiledExecutor(self._machine, self.settings, run, problem).gradient()

    def predictions(
        self, parameters: Tensor, buffers: Buffers, samples: SampleStore
    ) -> Iterator[tuple[Any, Tensor]]:
        for inputs, targets in self._evaluation_batches(samples):
            outputs = self._machine.predict(parameters, inputs)
            yield outputs.log_softmax(1) if self._takes_logarithms else outputs, targets

    def client_scores(
        self, run: LocalRun, problem: LocalProblem, data: ClientData
    ) -> dict[str, Tensor]:
        rows, sizes = data.rows_of(run.clients)
        fits = 0 < len(rows) * self._machine.outputs <= _MOST_OUTPUTS
        if not (fits and isinstance(data.samples, Samples)):
            return super().client_scores(run, problem, data)
        task, (inputs, targets) = self.model.task, data.samples.tensors
        start = problem.start.squeeze(0) if problem.start.dim() > 1 else problem.start
        outputs, targets = self._machine.predict_runs(start, inputs, rows, sizes), targets[rows]
        outputs = outputs.log_softmax(1) if self._takes_logarithms else outputs
        each = torch.vmap(task.totals)(outputs[:, None], targets[:, None])
        each |= {"loss": task.losses(outputs, targets), "count": torch.ones(len(rows))}
        owners = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
        zeros = torch.zeros(len(sizes), dtype=torch.float64)
        return {name: zeros.index_add(0, owners, values.double()) for name, values in each.items()}

    def _evaluation_batches(self, samples: SampleStore) -> Iterator[tuple[Tensor, Tensor]]:
        if isinstance(samples, Samples):  # views, so only the outputs take memory
            size = max(1, _MOST_OUTPUTS // self._machine.outputs)
            return (samples[first : first + size].tensors for first in range(0, len(samples), size))
        rows, size = np.arange(len(samples)), self.model.evaluation_size
        return samples.batches(Request(rows[first : first + size]) for first in rows[::size])

    @property
    def chunk_bytes(self) -> int:
        """Threads share a chunk, so it is the largest whose memory the allocator reuses."""
        return super().chunk_bytes * 31 // 16

    def bytes_per_client(self, samples: int, width: int, sample_bytes: int) -> int:
        """Only a client's result waits in the chunk. All else is its thread's."""
        return self.model.layout.parameters.size * self.model.layout.dtype.itemsize
