"""Local training by compiled kernels: each thread takes one client at a time, in its own cache."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import ClientData, Request, Samples, SampleStore
from fedsim.training.backends.base import Backend
from fedsim.training.backends.compiled.compiler import Compiler, Routine
from fedsim.training.backends.compiled.executor import CompiledExecutor, joined_buffers
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.machine import Machine, Slicing, pieces
from fedsim.training.backends.compiled.summed import Summed, TrainedCohort
from fedsim.training.backends.loop.backend import LoopBackend
from fedsim.training.batches import Batcher
from fedsim.training.comparison import failure
from fedsim.training.descent import drive
from fedsim.training.graphs.steps import CapturedSteps
from fedsim.training.graphs.tracer import is_exact
from fedsim.training.layout import Buffers
from fedsim.training.local_run import LocalProblem, LocalRun
from fedsim.training.model import Model
from fedsim.training.position_tasks import PositionTask
from fedsim.training.settings import ClientSettings

# A large cohort is added up in at least so many sums, which threads work on side by side, of
# between so many clients each.
_SUMS, _CLIENTS_IN_A_SUM = 12, (4, 32)
_MOST_OUTPUTS = 2**22
# Where each size of batch needs a program: the most nodes of them all, and bytes of the largest.
_MOST_NODES, _MOST_BYTES = 40_000, 2**28


class Compilers:
    """Those of one model, by the parameters that are trained. All its back ends share them."""

    def __init__(self, steps: CapturedSteps, target: Target | None = None) -> None:
        self.steps, self._target = steps, target or Target.of_host()
        self._made: dict[object, Compiler] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """Programs hold addresses, so a copy is built anew, for the processor where it arrives."""
        return type(self), (self.steps,)

    def of(self, trained: frozenset[str] | None, clip_norm: float | None) -> Compiler:
        key = trained or frozenset(self.steps.model.layout.parameters.names), clip_norm
        made = self._made.get(key) or Compiler(self.steps, self._target, *key)
        return self._made.setdefault(key, made)


class CompiledBackend(Backend):
    """Work that would need too many programs goes to the plain loop."""

    deals_out_clients = True

    def __init__(
        self,
        model: Model,
        settings: ClientSettings,
        compilers: Compilers,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(model, settings)
        self._compilers, self._steps = compilers, compilers.steps
        self._machine_for = cache(
            lambda trained: Machine(compilers.of(trained, clip_norm), settings)
        )
        self._machine = self._machine_for(None)
        self._loop = LoopBackend(model, settings)
        self._obstacles: dict[tuple[int, Routine], tuple[ClientData, str | None]] = {}
        self._rows_are_read = False

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model, self.settings, self._compilers)

    def descend(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        tests = problem.tolerance is not None and not problem.estimates
        is_one_job = run.batcher.is_resident and (run.steps <= run.steps_per_epoch).all()
        is_bare = problem.start.dim() == 1 and problem.terms.linear is None
        is_bare &= problem.tolerance is None and problem.terms.penalty is None
        is_bare &= problem.rule is None and bool(run.steps.all())
        is_summed = is_one_job and is_bare and len(run.clients) >= _CLIENTS_IN_A_SUM[0] * _SUMS
        if is_summed:  # it may run again, when the strategy has changed its own tensors
            problem = replace(problem, start=problem.start.detach().clone())
        executor = self._executor(run, problem, Routine.TRAIN, *[Routine.DIFFERENTIATE] * tests)
        if executor is None:
            return self._loop.descend(run, problem)
        if is_summed:
            return self._summed(executor, run, problem.start)
        drive(
            executor, run, problem, np.arange(len(run.clients)), self.stopping_test_gives_step(run)
        )
        executor.return_buffers()
        return executor.weights()

    def gradient(self, run: LocalRun, problem: LocalProblem) -> Tensor:
        executor = self._executor(run, problem, Routine.DIFFERENTIATE)
        return self._loop.gradient(run, problem) if executor is None else executor.gradient()

    def obstacle(self, data: ClientData, routine: Routine) -> str | None:
        """Why the kernels would be wrong for these clients' samples, or not worth their making."""
        if (id(data), routine) not in self._obstacles:
            self._obstacles = dict(list(self._obstacles.items())[-8:])
            self._obstacles[id(data), routine] = data, self._obstacle(data, routine)
        return self._obstacles[id(data), routine][1]

    def _obstacle(self, data: ClientData, routine: Routine) -> str | None:
        if isinstance(data.samples, Samples) and not all(map(is_exact, data.samples.tensors)):
            return "its samples have integers beyond 16 million"
        if not data.samples.has_fixed_shapes and not isinstance(self._steps.rows.example, Tensor):
            return "its samples differ in shape"
        batches = self._batches(routine, data.sizes[data.sizes > 0])
        if isinstance(task := self.model.task, PositionTask):
            # The loop passes over a batch without a target, and weighs slices by their targets.
            if not isinstance(data.samples, Samples) or not task.scores_each(data.samples.targets):
                return "a sample may have no position with a target"
            if not routine.is_training and max(batches, default=0) < data.sizes.max(initial=0):
                return "a pass over a client's positions takes several slices"
        if not batches or self._machine.slicing(routine, batches).is_padded:
            return None
        if max(batches) * self.model.traits.bytes_per_example > _MOST_BYTES:
            return "its batches are too large, and cannot be cut"
        nodes = len(self._machine.compiler.graph(routine, max(batches), False).nodes)
        if nodes * len(batches) > _MOST_NODES:
            return f"each of {len(batches):,} sizes of batch would need a program of its own"
        return None

    def _batches(self, routine: Routine, sizes: Integers) -> set[int]:
        """The sizes of those that the plain loop would take."""
        if routine.is_training:
            return pieces(sizes, self.settings.batch_sizes(sizes))
        return pieces(sizes, self.full_pass_shape(sizes)[0]) if len(sizes) else set()

    def _executor(
        self, run: LocalRun, problem: LocalProblem, *routines: Routine
    ) -> CompiledExecutor | None:
        machine, slicings = self._machine_for(problem.trained), dict[bool, Slicing]()
        for routine in routines:
            self._steps.refresh(routine.is_training)
            if self.obstacle(run.batcher.data, routine) or not all(map(is_exact, problem.buffers)):
                return None
            slicings[routine.is_training] = machine.slicing(
                routine, self._batches(routine, run.sizes)
            )
        if not isinstance(self._steps.rows.example, Tensor):
            data = run.batcher.data
            assert isinstance(data.samples, LazySamples)
            data = replace(data, samples=data.samples.mapped(self._steps.rows.joined))
            run = replace(run, batcher=Batcher(data, machine.dtype, self.model.device))
        return CompiledExecutor(machine, self.settings, run, problem, slicings)

    def _summed(self, executor: CompiledExecutor, run: LocalRun, start: Tensor) -> Tensor:
        """Whether the rows are kept changes no result: training again gives the same bits."""
        groups = max(_SUMS, len(run.clients) // _CLIENTS_IN_A_SUM[1])
        change, losses, kept = executor.sum_of_changes(groups, self._rows_are_read)
        run.count_steps(np.arange(len(run.clients)), run.steps)
        run.work.loss_sum.add_(losses)
        self._rows_are_read = False

        def parameters(takes: bool) -> Tensor:
            nonlocal kept
            self._rows_are_read = True
            rows = executor.sum_of_changes(groups, True)[2] if kept is None else kept
            assert rows is not None
            kept = None if takes else rows
            return rows

        return Summed.of(TrainedCohort(start, run.sizes, change, parameters))

    def predictions(
        self, parameters: Tensor, buffers: Buffers, samples: SampleStore
    ) -> Iterator[tuple[Any, Tensor]]:
        if not (samples.has_fixed_shapes and self._predicts(np.array([len(samples)]))):
            yield from super().predictions(parameters, buffers, samples)
            return
        for inputs, targets in self._evaluation_batches(samples):
            if is_exact(inputs):
                yield self._machine.predict(parameters, buffers.to_vector(), inputs), targets
            else:
                yield from super().predictions(parameters, buffers, Samples(inputs, targets))

    def client_scores(
        self, run: LocalRun, problem: LocalProblem, data: ClientData
    ) -> dict[str, Tensor]:
        (rows, sizes), task = data.rows_of(run.clients), self.model.task
        is_resident = isinstance(data.samples, Samples) and data.samples.inputs.is_floating_point()
        if not (task.per_example and is_resident and self._predicts(sizes)):
            return super().client_scores(run, problem, data)
        if not 0 < len(rows) * self._outputs <= _MOST_OUTPUTS:
            return super().client_scores(run, problem, data)
        assert isinstance(data.samples, Samples)
        (inputs, targets), machine = data.samples.tensors, self._machine
        start = problem.start.squeeze(0) if problem.start.dim() > 1 else problem.start
        buffers = joined_buffers(problem.buffers, len(sizes), machine.dtype)
        outputs, targets = machine.predict_runs(start, buffers, inputs, rows, sizes), targets[rows]
        each = torch.vmap(task.totals)(outputs[:, None], targets[:, None])
        each |= {"loss": task.losses(outputs, targets), "count": torch.ones(len(rows))}
        owners = torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes))
        zeros = torch.zeros(len(sizes), dtype=torch.float64)
        return {name: zeros.index_add(0, owners, values.double()) for name, values in each.items()}

    def _predicts(self, sizes: Integers) -> bool:
        """Whether the kernels give the outputs for sets of samples of these sizes."""
        self._steps.refresh(False)
        batches = pieces(sizes, self.model.evaluation_size)
        return bool(self._outputs) and self._machine.slicing(Routine.PREDICT, batches).is_padded

    @cached_property
    def _outputs(self) -> int:
        """For a sample; none if they cannot be captured."""
        fails = failure(lambda: self._machine.output_shape)
        return 0 if fails else int(np.prod(self._machine.output_shape))

    def _evaluation_batches(self, samples: SampleStore) -> Iterator[tuple[Tensor, Tensor]]:
        """A loss of the user's own may depend on the batches, so it gets the usual ones."""
        if isinstance(samples, Samples) and self.model.task.per_example:
            size = max(1, _MOST_OUTPUTS // self._outputs)  # views, so only the outputs take memory
            return (samples[first : first + size].tensors for first in range(0, len(samples), size))
        rows, size = np.arange(len(samples)), self.model.evaluation_size
        batches = samples.batches(Request(rows[first : first + size]) for first in rows[::size])
        return map(self._steps.rows.joined, batches)

    @property
    def chunk_bytes(self) -> int:
        """Threads share a chunk, so it is the largest whose memory the allocator reuses."""
        return super().chunk_bytes * 31 // 16

    def bytes_per_client(self, samples: int, width: int, sample_bytes: int) -> int:
        """Only a client's result waits in the chunk. All else is its thread's."""
        return self.model.layout.parameters.size * self.model.layout.dtype.itemsize
