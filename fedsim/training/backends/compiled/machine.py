"""Sharing jobs among threads, each with a network of its own."""

import math
import threading
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedsim.training.backends.chains import Link
from fedsim.training.backends.compiled.kernels.driver import drive
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.backends.compiled.network import Network, Routine
from fedsim.training.backends.compiled.program import JOB, Memory
from fedsim.training.model import Model
from fedsim.training.settings import ClientSettings
from fedsim.training.tasks import Classification

# These decide the order of sums, so none is read from the machine.
_MOST_ACTIVATION_BYTES = 8 * 2**20
# Where the slices are ours to choose, they have this many samples, and these bytes if they can.
_SLICE_SAMPLES, _SLICE_BYTES = (12, 96), 128 * 2**10
# A batch that is larger than so many slices is cut into them, to stay in the cache.
_SLICES_IN_A_BATCH = 3
# Waking a thread takes as long as this many multiplications.
_WORTH_A_THREAD = 500_000
_SLICES_PER_PREDICTION_JOB = 8


class Machine:
    def __init__(
        self,
        chain: list[Link],
        model: Model,
        settings: ClientSettings,
        target: Target,
        trained: frozenset[str] | None = None,
    ) -> None:
        trained = trained or frozenset(model.layout.parameters.names)
        self.dtype, self.size = model.layout.dtype, model.layout.parameters.size
        self._shape, (self.outputs,) = chain[0].before, chain[-1].after
        self._classifies = isinstance(model.task, Classification)
        stored = [link.after for link in chain if link.names]
        sample_bytes = sum(map(math.prod, [self._shape, *stored])) * self.dtype.itemsize
        most = max(1, _MOST_ACTIVATION_BYTES // sample_bytes)
        weights = sum(value.numel() for link in chain for value in link.layer.parameters())
        # Each slice reads all the weights, so it may as well be as large as they are.
        wanted = max(_SLICE_BYTES, weights * self.dtype.itemsize) // sample_bytes
        self.slice = min(int(np.clip(wanted, *_SLICE_SAMPLES)), most)
        batch, most = settings.batch_size, min(most, _SLICES_IN_A_BATCH * self.slice)
        self.capacity = max(self.slice, 0 if batch == "full" or batch > most else batch)
        self._work = sum(
            link.layer.get_parameter("weight").numel() * math.prod(link.after[1:])
            for link in chain
            if link.names
        )
        self._new_network = partial(Network, chain, model, settings, target, self.capacity, trained)
        self._lock = threading.Lock()  # a strategy may read its results late, on any thread
        self._networks = [self._new_network()]

    @property
    def moments(self) -> int:
        """How many numbers the optimiser keeps for a client."""
        return int(self._networks[0].moments.size)

    def run(self, routine: Routine, jobs: Memory, groups: int | None = None) -> None:
        """A job's result does not depend on the thread that takes it. Put the longest first.

        Jobs whose numbers are equal modulo `groups` run in their order, so they may share a sum.
        """
        groups = groups or len(jobs)
        jobs["address"] = jobs.ctypes.data + JOB.itemsize * np.arange(len(jobs))
        worth = 1 + int(jobs["samples"].sum()) * self._work // _WORTH_A_THREAD
        threads, taken = min(torch.get_num_threads(), groups, worth), np.zeros(1, np.int64)
        while len(self._networks) < threads:
            self._networks.append(self._new_network())
        shared = [jobs.ctypes.data, len(jobs), groups, taken.ctypes.data]
        arguments = [shared + network.programs(routine) for network in self._networks[:threads]]
        with self._lock:
            self._networks[0].library.call_in_parallel(drive().kernel, arguments)

    def predict(self, parameters: Tensor, inputs: Tensor) -> Tensor:
        rows, size = np.arange(len(inputs)), _SLICES_PER_PREDICTION_JOB * self.slice
        return self.predict_runs(
            parameters, inputs, rows, np.minimum(len(rows) - rows[::size], size)
        )

    def predict_runs(
        self, parameters: Tensor, inputs: Tensor, rows: Memory, sizes: Memory
    ) -> Tensor:
        """For these `rows` of the inputs, in runs of `sizes`, each with a row of `parameters`."""
        parameters, inputs = parameters.detach().to(self.dtype).contiguous(), self.checked(inputs)
        outputs, firsts = inputs.new_empty(len(rows), self.outputs), sizes.cumsum() - sizes
        jobs = np.zeros(len(sizes), JOB)
        jobs["samples"] = jobs["remaining"] = sizes
        jobs["width"] = np.maximum(sizes, 1)
        jobs["slice"], jobs["start"] = self.slice, addresses(parameters, np.arange(len(sizes)))
        jobs["inputs"], jobs["rows"] = inputs.data_ptr(), rows.ctypes.data + rows.itemsize * firsts
        jobs["outputs"] = addresses(outputs, firsts)
        self.run(Routine.PREDICT, jobs)
        return outputs

    def checked(self, inputs: Tensor) -> Tensor:
        """The kernels read raw memory, so it must be what they take it for."""
        if inputs.shape[1:] != self._shape or inputs.dtype != self.dtype:
            raise ValueError(
                f"The model takes samples of {self.dtype} {list(self._shape)}, and these are "
                f"{inputs.dtype} {list(inputs.shape[1:])}"
            )
        return inputs.contiguous()

    def require_known_labels(self, targets: Tensor) -> None:
        if self._classifies and not 0 <= int(targets.min()) <= int(targets.max()) < self.outputs:
            raise ValueError(f"A label is not among the model's classes, 0 to {self.outputs - 1}")


def addresses(table: Tensor, rows: Memory) -> Memory:
    """Of these rows. One vector stands for all of them."""
    stride = table.stride(0) * table.itemsize if table.dim() > 1 else 0
    return np.asarray(table.data_ptr() + stride * rows)
