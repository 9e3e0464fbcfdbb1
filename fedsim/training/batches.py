"""Batches for a stack of clients of unequal sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.data.samples import ClientData
from fedsim.randomness import Integers, hashed


@dataclass(frozen=True)
class Batch:
    """One batch for each client, `[clients, width, ...]`, padded with the client's own samples."""

    inputs: Tensor
    targets: Tensor
    counts: Integers
    """How many of each client's examples are real."""
    seeds: NDArray[np.uint64]
    """For a module that draws random numbers."""
    training: bool

    @property
    def is_padded(self) -> bool:
        return bool(self.counts.min() < self.inputs.shape[1])

    def shares(self, dtype: torch.dtype) -> Tensor:
        """Each example's weight in its client's mean: 1/count, or 0 for padding."""
        counts = self.counts[:, None]
        shares = (np.arange(self.inputs.shape[1]) < counts) / counts
        return torch.from_numpy(shares).to(self.inputs.device, dtype)


class Batcher:
    """Gathers batches into one reused buffer, so a batch is valid only until the next.

    Fresh memory for each step would cost a page fault for every 4 kB, more than the copy itself.
    """

    def __init__(self, data: ClientData) -> None:
        self._data = data
        self._buffer = data.samples.inputs[:0].clone()

    def one_pass(
        self,
        clients: Integers,
        steps: Integers,
        width: int,
        seeds: NDArray[np.uint64],
        training: bool,
    ) -> Iterator[Batch]:
        """Each step's batch, for the clients that still have one. `steps` must be descending.

        For training each client's samples are shuffled by its seed; otherwise they are in order.
        """
        starts, sizes = self._data.locate(clients)
        positions = np.arange(sizes.max())
        if training:
            keys = hashed(0, "shuffle", seeds[:, None], positions)
            keys[positions >= sizes[:, None]] = np.iinfo(np.uint64).max
            positions = np.argsort(keys, axis=1)
        rows = self._data.indices[starts[:, None] + np.minimum(positions, sizes[:, None] - 1)]
        order = torch.from_numpy(rows).to(self._buffer.device)
        step_seeds = hashed(0, "module", seeds, np.arange(steps[0])[:, None])
        for step in range(steps[0]):
            active, start = int((steps > step).sum()), step * width
            counts = np.minimum(sizes[:active] - start, width)
            inputs, targets = self._gather(order[:active, start : start + counts.max()])
            yield Batch(inputs, targets, counts, step_seeds[step, :active], training)

    def _gather(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        inputs, targets = self._data.samples.tensors
        rows = chosen.reshape(-1)
        if len(rows) > len(self._buffer):
            self._buffer = inputs.new_empty((len(rows), *inputs.shape[1:]))
        gathered = torch.index_select(inputs, 0, rows, out=self._buffer.detach()[: len(rows)])
        return gathered.unflatten(0, chosen.shape), targets[chosen]
