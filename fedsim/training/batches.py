"""Batches for a stack of clients of unequal sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.data.samples import ClientData, Samples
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


@dataclass(frozen=True)
class Pass:
    """One pass of some clients over their samples, each in an order of its own."""

    samples: Samples
    order: Tensor
    """`[clients, longest]` indices into `samples`."""
    sizes: Integers
    seeds: NDArray[np.uint64]
    training: bool

    @classmethod
    def over(
        cls, data: ClientData, clients: Integers, seeds: NDArray[np.uint64], training: bool
    ) -> "Pass":
        """Shuffled by each client's seed for training, and in stored order otherwise."""
        starts, sizes = data.locate(clients)
        positions = np.arange(sizes.max())
        if training:
            keys = hashed(0, "shuffle", seeds[:, None], positions)
            keys[positions >= sizes[:, None]] = np.iinfo(np.uint64).max
            positions = np.argsort(keys, axis=1)
        order = data.indices[starts[:, None] + np.minimum(positions, sizes[:, None] - 1)]
        device = data.samples.inputs.device
        return cls(data.samples, torch.from_numpy(order).to(device), sizes, seeds, training)

    def batches(self, width: int, steps: Integers) -> Iterator[Batch]:
        """Each step's batch, for the clients that still have one. `steps` must be descending."""
        seeds = hashed(0, "module", self.seeds, np.arange(steps[0])[:, None])
        for step in range(steps[0]):
            active = int((steps > step).sum())
            start = step * width
            counts = np.minimum(self.sizes[:active] - start, width)
            chosen = self.order[:active, start : start + counts.max()]
            inputs, targets = (
                tensor.index_select(0, chosen.reshape(-1)).unflatten(0, chosen.shape)
                for tensor in self.samples.tensors
            )
            yield Batch(inputs, targets, counts, seeds[step, :active], self.training)
