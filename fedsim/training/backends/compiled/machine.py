"""Sharing jobs among threads, each with a workspace of its own."""

import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedsim.core.randomness import Integers
from fedsim.training.backends.compiled.compiler import Compiler, Routine
from fedsim.training.backends.compiled.kernels.driver import drive
from fedsim.training.backends.compiled.program import JOB, Memory
from fedsim.training.settings import ClientSettings

# These decide the order of sums, so none is read from the machine.
_MOST_ACTIVATION_BYTES = 64 * 2**20
# Where the slices are ours to choose, their widest array has these bytes if it can.
_SLICE_BYTES, _MOST_SAMPLES = 128 * 2**10, 96
# A batch that is larger than so many slices is cut into them, to stay in the cache.
_SLICES_IN_A_BATCH = 3
# A short batch is padded to one of a few sizes: as many as have so many nodes in all.
_NODES_OF_ALL_SIZES, _MOST_SIZES = 1000, 12
# Waking a thread takes as long as a pass over this many bytes.
_WORTH_A_THREAD = 500_000
# A job first copies the weights, so it takes several slices, but each thread needs a few jobs.
_SLICES_PER_PREDICTION_JOB, _JOBS_PER_THREAD = 8, 4


class Slicing(NamedTuple):
    size: int
    """The most samples that a program takes at once."""
    is_padded: bool
    """If not, each size of slice has a program of its own."""


class Machine:
    def __init__(self, compiler: Compiler, settings: ClientSettings) -> None:
        self.compiler, self._settings = compiler, settings
        layout, traits = compiler.steps.model.layout, compiler.steps.model.traits
        self.dtype, self.size = layout.dtype, layout.parameters.size
        self.moments = compiler.moments(settings).size
        """How many numbers the optimiser keeps for a client."""
        most = max(1, _MOST_ACTIVATION_BYTES // traits.bytes_per_example)
        wanted = max(_SLICE_BYTES, bytes_read(compiler.steps.model.module)) // traits.widest_bytes
        self.slice = self.capacity = max(1, min(wanted, _MOST_SAMPLES, most))
        if (batch := settings.batch_size) != "full":
            fits = batch <= min(most, _SLICES_IN_A_BATCH * self.slice)
            self.capacity = batch if fits else math.ceil(batch / math.ceil(batch / self.slice))
        self._work = self.size + 4 * traits.bytes_per_example
        self._lock = threading.Lock()  # a strategy may read its results late, on any thread
        self._workspaces: list[tuple[Memory, int]] = []
        self._extent = 0, 0

    def slicing(self, routine: Routine, batches: set[int]) -> Slicing:
        """For steps that the plain loop would take on batches of these sizes."""
        steps, size = self.compiler.steps, self.capacity if routine.is_training else self.slice
        may_pad = routine is Routine.PREDICT or steps.model.task.per_example
        if may_pad and steps.may_cut(routine.is_training, [size, *batches]):
            padded = Slicing(size, True)
            programs = {self._padded(routine, n, padded) for n in pieces(batches, size)}
            if steps.may_cut(routine.is_training, programs):
                return padded
        return Slicing(max(batches, default=1), False)

    def run(
        self, routine: Routine, jobs: Memory, slicing: Slicing, groups: int | None = None
    ) -> None:
        """A job's result does not depend on the thread that takes it. Put the longest first.

        Jobs whose numbers are equal modulo `groups` run in their order, so they may share a sum.
        """
        groups, compiler = groups or len(jobs), self.compiler
        is_one_slice = not slicing.is_padded or self._settings.batch_size == self.capacity
        if routine is Routine.TRAIN and self._settings.is_plain_sgd and is_one_slice:
            routine = Routine.DESCEND
        batches = pieces(jobs["samples"], jobs["width"])
        programs = {
            n: compiler.for_slice(routine, self._padded(routine, n, slicing), slicing.is_padded)
            for n in pieces(batches, slicing.size)
        }
        table = np.zeros(1 + max(programs, default=0), np.int64)
        table[list(programs)] = [program.address for program in programs.values()]
        jobs["programs"], jobs["slice"] = table.ctypes.data, slicing.size
        jobs["address"] = jobs.ctypes.data + JOB.itemsize * np.arange(len(jobs))
        around = [program.address for program in compiler.around_slices(routine, self._settings)]
        worth = 1 + int(jobs["samples"].sum() + len(jobs)) * self._work // _WORTH_A_THREAD
        threads, taken = min(torch.get_num_threads(), groups, worth), np.zeros(1, np.int64)
        shared = [jobs.ctypes.data, len(jobs), groups, taken.ctypes.data]
        with self._lock:
            arguments = [[*shared, address, *around] for address in self._addresses(threads)]
            compiler.library.call_in_parallel(drive().kernel, arguments)
        if jobs["fault"].any():
            raise IndexError(
                "A label is not among the model's classes, or another index is out of range"
            )

    def predict(self, parameters: Tensor, buffers: Tensor, inputs: Tensor) -> Tensor:
        slices = math.ceil(len(inputs) / (self.slice * _JOBS_PER_THREAD * torch.get_num_threads()))
        rows, size = np.arange(len(inputs)), self.slice * min(slices, _SLICES_PER_PREDICTION_JOB)
        sizes = np.minimum(len(rows) - rows[::size], size)
        return self.predict_runs(parameters, buffers, inputs, rows, sizes)

    def predict_runs(
        self, parameters: Tensor, buffers: Tensor, inputs: Tensor, rows: Memory, sizes: Memory
    ) -> Tensor:
        """For these `rows` of the inputs, in runs of `sizes`, each with its row of tensors."""
        parameters, buffers = (
            t.detach().to(self.dtype).contiguous() for t in (parameters, buffers)
        )
        inputs, firsts = self.checked("inputs", inputs), sizes.cumsum() - sizes
        outputs = parameters.new_empty(len(rows), *self.output_shape)
        jobs, places = np.zeros(len(sizes), JOB), np.arange(len(sizes))
        jobs["samples"] = jobs["remaining"] = sizes
        jobs["width"] = np.maximum(sizes, 1)
        jobs["start"], jobs["buffers_in"] = (
            addresses(parameters, places),
            addresses(buffers, places),
        )
        jobs["inputs"], jobs["rows"] = inputs.data_ptr(), rows.ctypes.data + rows.itemsize * firsts
        jobs["outputs"] = addresses(outputs.view(len(rows), -1), firsts)
        self.run(Routine.PREDICT, jobs, Slicing(self.slice, True))
        return outputs

    @property
    def output_shape(self) -> tuple[int, ...]:
        return self.compiler.steps.predictions(self.slice).result.shape[1:]

    def checked(self, name: str, values: Tensor) -> Tensor:
        """The kernels read raw memory, so it must be what they take it for."""
        example = getattr(self.compiler.steps.examples, name)
        if (values.shape[1:], values.dtype) != (example.shape[1:], example.dtype):
            raise ValueError(
                f"The model takes {name} of {example.dtype} {list(example.shape[1:])}, and these "
                f"are {values.dtype} {list(values.shape[1:])}"
            )
        return values.contiguous()

    def _padded(self, routine: Routine, count: int, slicing: Slicing) -> int:
        if count == slicing.size or not slicing.is_padded:
            return count
        nodes = len(self.compiler.graph(routine, slicing.size, True).nodes)
        step = math.ceil(slicing.size / min(max(1, _NODES_OF_ALL_SIZES // nodes), _MOST_SIZES))
        return min(slicing.size, math.ceil(count / step) * step)

    def _addresses(self, threads: int) -> list[int]:
        """Of workspaces that have room for all the programs so far."""
        with self.compiler.lock:
            space = self.compiler.space
            if self._extent != (space.below, space.above):
                self._extent, self._workspaces = (space.below, space.above), []
            while len(self._workspaces) < threads:
                self._workspaces.append(space.allocated())
        return [address for _, address in self._workspaces[:threads]]


def bytes_read(module: nn.Module) -> int:
    """Each slice reads all weights but embeddings, so it may as well be as large as they are."""
    layers = [layer for layer in module.modules() if not isinstance(layer, nn.Embedding)]
    return sum(value.nbytes for layer in layers for value in layer.parameters(recurse=False))


def pieces(totals: Integers | set[int], most: Integers | int) -> set[int]:
    """The sizes that occur when each total is cut into pieces of at `most` so many."""
    totals = np.array(list(totals), np.int64) if isinstance(totals, set) else totals
    return {*np.minimum(totals, most).tolist(), *(totals % most).tolist()} - {0}


def addresses(table: Tensor, rows: Memory) -> Memory:
    """Of these rows. One vector stands for all of them."""
    stride = table.stride(0) * table.itemsize if table.dim() > 1 else 0
    return np.asarray(table.data_ptr() + stride * rows)
