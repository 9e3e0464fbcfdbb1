"""Batches for a stack of clients of unequal sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers, hashed
from fedsim.data.augmentation import Augmentation
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import ClientData, Collated, Request, Samples, Seeds


@dataclass(frozen=True)
class Batch:
    """One batch for each client, `[clients, width, ...]`, padded with the client's own samples."""

    inputs: Tensor
    targets: Tensor
    counts: Integers
    """How many of each client's examples are real."""
    shares: Tensor
    """Each example's weight in its client's mean: 1/count, or 0 for padding."""
    seeds: Seeds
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


class ClientBatch(NamedTuple):
    """One client's batch, without padding and of any structure."""

    samples: Collated
    size: int
    seed: np.uint64
    """For a module that draws random numbers."""
    training: bool


class Batcher:
    def __init__(
        self,
        data: ClientData,
        dtype: torch.dtype,
        device: torch.device,
        augmentation: Augmentation | None = None,
    ) -> None:
        self._data = data
        self._dtype = dtype
        self._device = device
        self._augmentation = augmentation

    @property
    def has_fixed_samples(self) -> bool:
        """Whether a sample is known to be the same in every pass."""
        store = self._data.samples
        is_random = isinstance(store, LazySamples) and store.reader.is_random
        return self._augmentation is None and not is_random

    def of_client(
        self, client: int, steps: int, width: int, seed: np.uint64, training: bool
    ) -> Iterator[ClientBatch]:
        """The same samples, step by step, that `one_pass` gives this client."""
        seeds = np.array([seed])
        (rows,), (sample_seeds,), _ = self._order(np.array([client]), width, seeds, training)
        spans = [slice(step * width, (step + 1) * width) for step in range(steps)]
        requests = [Request(rows[s], sample_seeds[s] if training else None) for s in spans]
        loaded, step_seeds = self._data.samples.batches(requests), np.arange(steps, dtype=np.uint64)
        for batch, request, own in zip(loaded, requests, seeds + step_seeds, strict=True):
            if training and self._augmentation is not None:
                batch = batch._replace(inputs=self._augmentation.of_batch(batch.inputs, own))
            yield ClientBatch(batch, len(request.rows), own, training)

    def one_pass(
        self,
        clients: Integers,
        steps: Integers,
        width: int,
        seeds: Seeds,
        training: bool,
        span: int = 1,
    ) -> Iterator[Window]:
        """Windows of `span` steps. `steps` must be descending."""
        rows, sample_seeds, sizes = self._order(clients, width, seeds, training)
        places = np.arange(rows.shape[1])
        counts = np.clip(sizes - width * np.arange(-(-len(places) // width))[:, None], 1, width)
        shares = (places < sizes[:, None]) / counts[places // width].T
        weights = torch.from_numpy(shares).to(self._device, self._dtype)
        active = (steps > np.arange(steps[0])[:, None]).sum(axis=1).tolist()
        step_seeds = seeds + np.arange(steps[0], dtype=np.uint64)[:, None]
        widths = [int(counts[step, :count].max()) for step, count in enumerate(active)]
        windows = [range(first, min(first + span, steps[0])) for first in range(0, steps[0], span)]
        parts = [
            np.s_[: active[taken[0]], taken[0] * width : taken[-1] * width + widths[taken[-1]]]
            for taken in windows
        ]
        gathered = self._gather(rows, sample_seeds if training else None, parts)
        for taken, (inputs, targets) in zip(windows, gathered, strict=True):
            batches = []
            for step in taken:
                at, count, filled = (step - taken[0]) * width, active[step], widths[step]
                own = slice(count), slice(at, at + filled)
                share = weights[:count, step * width : step * width + filled]
                real, own_seeds = counts[step, :count], step_seeds[step, :count]
                if training and self._augmentation is not None:
                    self._augmentation.of_stack(inputs[own], own_seeds, real)
                batches.append(Batch(inputs[own], targets[own], real, share, own_seeds, training))
            yield Window(inputs, batches)

    def whole(self, clients: Integers) -> tuple[Samples, Integers]:
        """All their samples, `[clients, most, ...]` and padded as a batch is, and their sizes."""
        rows, _, sizes = self._order(clients, 1, np.zeros(len(clients), np.uint64), False)
        (tensors,) = self._gather(rows, None, [np.s_[:, :]])
        return Samples(*tensors), sizes

    def _order(
        self, clients: Integers, width: int, seeds: Seeds, training: bool
    ) -> tuple[Integers, Seeds, Integers]:
        """Each client's rows of the store, `[clients, most]`, a seed for each, and the sizes.

        For training, a client's samples are shuffled by its seed, unless they make one batch.
        """
        starts, sizes = self._data.locate(clients)
        places = np.arange(sizes.max())
        positions = places
        if training and len(places) > width:
            keys = hashed(0, "shuffle", seeds[:, None], places)
            keys[sizes <= width] = places
            keys[places >= sizes[:, None]] = np.iinfo(np.uint64).max
            positions = np.argsort(keys, axis=1)
        positions = np.minimum(positions, sizes[:, None] - 1)
        rows = self._data.indices[starts[:, None] + positions]
        if self.has_fixed_samples:
            return rows, np.zeros_like(rows, np.uint64), sizes
        return rows, hashed(0, "sample", seeds[:, None], positions), sizes

    def _gather(
        self, rows: Integers, seeds: Seeds | None, parts: list[tuple[slice, slice]]
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """The inputs and the targets of each of these parts of `rows`, in its shape."""
        store = self._data.samples
        if isinstance(store, Samples):
            # Sent to a GPU once for the whole pass, so that no step waits for a copy.
            order = torch.from_numpy(rows).to(self._device)
            chosen = (order[part].reshape(-1) for part in parts)
            batches: Iterator[Collated]
            batches = (Collated(*(t.index_select(0, own) for t in store.tensors)) for own in chosen)
        else:
            batches = store.batches(
                Request(rows[part].ravel(), None if seeds is None else seeds[part].ravel())
                for part in parts
            )
        for part, (inputs, targets) in zip(parts, batches, strict=True):
            shape = rows[part].shape
            yield inputs.unflatten(0, shape), targets.unflatten(0, shape)
