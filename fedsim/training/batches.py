"""Batches for a stack of clients of unequal sizes."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers, hashed
from fedsim.data.samples import ClientData, Samples


@dataclass(frozen=True)
class Batch:
    """One batch for each client, `[clients, width, ...]`, padded with the client's own samples."""

    inputs: Tensor
    targets: Tensor
    counts: Integers
    """How many of each client's examples are real."""
    shares: Tensor
    """Each example's weight in its client's mean: 1/count, or 0 for padding."""
    seeds: NDArray[np.uint64]
    """For a module that draws random numbers."""
    training: bool

    @property
    def is_padded(self) -> bool:
        return bool(self.counts.min() < self.inputs.shape[1])


@dataclass(frozen=True)
class Window:
    """The samples of some steps in a row, for the clients that take the first of them."""

    inputs: Tensor
    batches: list[Batch]
    """Views of `inputs`, one after the other along its second axis."""


class Batcher:
    def __init__(self, data: ClientData, dtype: torch.dtype) -> None:
        self._data = data
        self._dtype = dtype
        self._device = data.samples.inputs.device

    def one_pass(
        self,
        clients: Integers,
        steps: Integers,
        width: int,
        seeds: NDArray[np.uint64],
        training: bool,
        span: int = 1,
    ) -> Iterator[Window]:
        """Windows of `span` steps. `steps` must be descending.

        For training each client's samples are shuffled by its seed, unless they make one batch.
        """
        starts, sizes = self._data.locate(clients)
        places = np.arange(sizes.max())
        positions = places
        if training and len(places) > width:
            keys = hashed(0, "shuffle", seeds[:, None], places)
            keys[sizes <= width] = places
            keys[places >= sizes[:, None]] = np.iinfo(np.uint64).max
            positions = np.argsort(keys, axis=1)
        rows = self._data.indices[starts[:, None] + np.minimum(positions, sizes[:, None] - 1)]
        counts = np.clip(sizes - width * np.arange(-(-len(places) // width))[:, None], 1, width)
        # Sent to a GPU once for the whole pass, so that no step waits for a copy.
        order = torch.from_numpy(rows).to(self._device)
        shares = (places < sizes[:, None]) / counts[places // width].T
        weights = torch.from_numpy(shares).to(self._device, self._dtype)
        active = (steps > np.arange(steps[0])[:, None]).sum(axis=1).tolist()
        step_seeds = seeds + np.arange(steps[0], dtype=np.uint64)[:, None]
        for first in range(0, steps[0], span):
            taken = range(first, min(first + span, steps[0]))
            widths = [int(counts[step, : active[step]].max()) for step in taken]
            begin, end = first * width, taken[-1] * width + widths[-1]
            inputs, targets = self._gather(order[: active[first], begin:end])
            batches = []
            for step, filled in zip(taken, widths, strict=True):
                at, count = step * width - begin, active[step]
                own = slice(count), slice(at, at + filled)
                share = weights[:count, step * width : step * width + filled]
                real = counts[step, :count]
                batches.append(
                    Batch(
                        inputs[own], targets[own], real, share, step_seeds[step, :count], training
                    )
                )
            yield Window(inputs, batches)

    def whole(self, clients: Integers) -> tuple[Samples, Integers]:
        """All their samples, `[clients, most, ...]` and padded as a batch is, and their sizes."""
        starts, sizes = self._data.locate(clients)
        places = np.minimum(np.arange(sizes.max()), sizes[:, None] - 1)
        rows = torch.from_numpy(self._data.indices[starts[:, None] + places])
        return Samples(*self._gather(rows.to(self._device))), sizes

    def _gather(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        rows = chosen.reshape(-1)
        inputs, targets = (
            t.index_select(0, rows).unflatten(0, chosen.shape) for t in self._data.samples.tensors
        )
        return inputs, targets
