"""DP-SGD on the kernels, which add up the clipped gradients of a step's samples one by one."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.training.backends.compiled.backend import CompiledBackend, Compilers
from fedsim.training.backends.compiled.compiler import Routine
from fedsim.training.backends.compiled.executor import CompiledExecutor
from fedsim.training.backends.compiled.machine import Machine, Slicing, addresses
from fedsim.training.backends.private.loop import PrivateLoop
from fedsim.training.backends.private.mechanism import DPSGD, PoissonBatch, require_covered
from fedsim.training.descent import drive
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings


class PrivateCompiled(CompiledBackend):
    def __init__(
        self, model: Model, settings: ClientSettings, compilers: Compilers, mechanism: DPSGD
    ) -> None:
        super().__init__(model, settings, compilers, mechanism.clip_norm)
        self._mechanism, self._loop = mechanism, PrivateLoop(model, settings, mechanism)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.settings, self._compilers, self._mechanism)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        require_covered(problem)
        self._steps.refresh(True)
        machine, rows = self._machine_for(problem.trained), np.arange(len(run.clients))
        executor = _PrivateExecutor(machine, self.settings, run, problem, self._mechanism)
        drive(executor, run, problem, rows, self.stopping_test_gives_step(run))
        return executor.weights()

    @property
    def chunk_bytes(self) -> int:
        """Each step passes over the chunk several times, so it should stay in the cache."""
        return super().chunk_bytes // 4


class _PrivateExecutor(CompiledExecutor):
    def __init__(
        self,
        machine: Machine,
        settings: ClientSettings,
        run: LocalRun,
        problem: LocalProblem,
        mechanism: DPSGD,
    ) -> None:
        super().__init__(machine, settings, run, problem, {True: Slicing(1, False)})
        self._mechanism = mechanism

    def epoch(self, rows: Integers, epoch: int) -> None:
        sizes = self._settings.batch_sizes(self._run.sizes[rows])
        self.weights()
        for batch in self._mechanism.batches(self._run, rows, epoch, sizes):
            active = rows[: len(batch.counts)]
            mean = self._mechanism.noised_mean(self._clipped(active, batch), batch)
            if self._machine.compiler.steps.model.task.sums_loss:
                mean *= torch.from_numpy(batch.expected)[:, None]
            self._step(active, mean)

    def _clipped(self, rows: Integers, batch: PoissonBatch) -> Tensor:
        places, seeds = np.arange(len(rows)), np.ascontiguousarray(batch.seeds)
        selection = self._run.batcher.selected(batch.rows, batch.counts, seeds)
        jobs, sums = (
            self._jobs(rows, selection),
            self._result.new_empty(len(rows), self._machine.size),
        )
        jobs["seeds"] = addresses(torch.from_numpy(seeds.view(np.int64)), places)
        jobs["width"], jobs["slice_weight"] = batch.rows.shape[1], 1
        jobs["gradient_out"], jobs["offset"], jobs["buffers_out"] = addresses(sums, places), 0, 0
        self._machine.run(Routine.GRADIENT, jobs, self._slicings[True])
        sums[np.flatnonzero(batch.counts == 0)] = 0
        return sums
