"""Batches for a stack of clients of unequal sizes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import Integers, hashed
from fedsim.data.augmentation import Augmentation
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import ClientData, Collated, Request, Samples, Seeds
from fedsim.training.dropout import MaskKeys

# Samples that must be loaded or augmented first are made ready this much at a time.
_WINDOW_BYTES = 16 * 2**20


@dataclass(frozen=True)
class Batch:
    """One batch for each client, `[clients, width, ...]`, padded with the client's own samples."""

    inputs: Tensor
    targets: Tensor
    counts: Integers
    """How many of each client's examples are real."""
    shares: Tensor
    """Each example's weight in its client's mean: 1/count, or 0 for padding."""
    keys: MaskKeys
    """From a seed for each client or, under DP-SGD, for each example."""
    training: bool
    rows: Integers | None = None
    """The clients' places in their cohort, for a strategy's own loss."""

    def select(self, places: Integers, count: int) -> "Batch":
        """The first `count` examples of these clients, who have at least so many."""
        index = uploaded(places, self.inputs.device)
        return Batch(
            self.inputs[index, :count],
            self.targets[index, :count],
            np.full(len(places), count),
            self.shares[index, :count],
            MaskKeys(self.keys.seeds[places]),
            self.training,
            None if self.rows is None else self.rows[places],
        )

    @property
    def is_padded(self) -> bool:
        return bool(self.counts.min() < self.inputs.shape[1])


class StepSamples(NamedTuple):
    """The samples of some steps in a row, for the first so many clients of a pass."""

    inputs: Tensor
    targets: Tensor
    rows: Integers
    """For each client, where its samples are in those two."""
    counts: Integers
    """How many of its `rows` are real."""
    seeds: Seeds
    """Those of the first step."""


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
        self.data = data
        self._dtype = dtype
        self._device = device
        self._augmentation = augmentation

    @property
    def has_fixed_samples(self) -> bool:
        """Whether a sample is known to be the same in every pass."""
        store = self.data.samples
        is_random = isinstance(store, LazySamples) and store.reader.is_random
        return self._augmentation is None and not is_random

    @property
    def is_resident(self) -> bool:
        """Whether training can read the samples where they lie."""
        return isinstance(self.data.samples, Samples) and self._augmentation is None

    def of_client(
        self, client: int, steps: int, width: int, seed: np.uint64, training: bool
    ) -> Iterator[ClientBatch]:
        """The same samples, step by step, that `one_pass` gives this client."""
        seeds = np.array([seed])
        (rows,), (sample_seeds,), _ = self._order(np.array([client]), width, seeds, training)
        spans = [slice(step * width, (step + 1) * width) for step in range(steps)]
        requests = [Request(rows[s], sample_seeds[s] if training else None) for s in spans]
        loaded, step_seeds = self.data.samples.batches(requests), np.arange(steps, dtype=np.uint64)
        for batch, request, own in zip(loaded, requests, seeds + step_seeds, strict=True):
            if training and self._augmentation is not None:
                batch = batch._replace(inputs=self._augmentation.of_batch(batch.inputs, own))
            yield ClientBatch(batch, len(request.rows), own, training)

    def singly(self, rows: Integers, seeds: Seeds) -> Iterator[ClientBatch]:
        """These rows of the store for training, each as a batch of its own."""
        requests = (Request(*parts) for parts in zip(rows[:, None], seeds[:, None], strict=True))
        for batch, seed in zip(self.data.samples.batches(requests), seeds, strict=True):
            if self._augmentation is not None:
                batch = batch._replace(inputs=self._augmentation.of_batch(batch.inputs, seed))
            yield ClientBatch(batch, 1, seed, True)

    def stacked_singly(self, rows: Integers, counts: Integers, seeds: Seeds) -> Batch:
        """`singly` for `[clients, width]` rows at once. Each real sample has the share 1."""
        ((inputs, targets),) = self.data.samples.batches([Request(rows.ravel(), seeds.ravel())])
        if self._augmentation is not None:
            self._augmentation.of_stack(inputs[:, None], seeds.ravel(), np.ones(rows.size, int))
        shares = uploaded(np.arange(rows.shape[1]) < counts[:, None], self._device, self._dtype)
        inputs, targets = (values.unflatten(0, rows.shape) for values in (inputs, targets))
        return Batch(inputs, targets, counts, shares, MaskKeys(seeds), True)

    def selected(self, rows: Integers, counts: Integers, seeds: Seeds) -> StepSamples:
        """The same for the kernels. Samples that are ready are not copied."""
        if isinstance(store := self.data.samples, Samples) and self.is_resident:
            return StepSamples(*store.tensors, np.ascontiguousarray(rows), counts, seeds[:, 0])
        batch, places = self.stacked_singly(rows, counts, seeds), np.arange(rows.size)
        inputs, targets = batch.inputs.flatten(0, 1), batch.targets.flatten(0, 1)
        return StepSamples(inputs, targets, places.reshape(rows.shape), counts, seeds[:, 0])

    def one_pass(
        self, clients: Integers, steps: Integers, width: int, seeds: Seeds, training: bool
    ) -> Iterator[Batch]:
        """A batch for each step, of the clients that take it. `steps` must be descending."""
        for window in self._copied(clients, steps, width, seeds, training, 1):
            shape, counts = window.rows.shape, window.counts
            shares = (np.arange(shape[1]) < counts[:, None]) / counts[:, None]
            weights = uploaded(shares, self._device, self._dtype)
            inputs, targets = (values.unflatten(0, shape) for values in window[:2])
            yield Batch(inputs, targets, counts, weights, MaskKeys(window.seeds), training)

    def selections(
        self,
        clients: Integers,
        steps: Integers,
        width: int,
        seeds: Seeds,
        training: bool,
        span: int,
    ) -> Iterator[StepSamples]:
        """The same pass, up to `span` steps at a time. Samples that are ready are not copied."""
        store = self.data.samples
        if not isinstance(store, Samples) or (training and not self.is_resident):
            fitting = _WINDOW_BYTES // (len(clients) * width * store.sample_bytes)
            yield from self._copied(clients, steps, width, seeds, training, min(span, fitting or 1))
            return
        rows, _, sizes = self._order(clients, width, seeds, training)
        for step, part, counts in _windows(sizes, steps, width, span):
            yield StepSamples(*store.tensors, rows[part], counts, seeds[part[0]] + np.uint64(step))

    def _copied(
        self,
        clients: Integers,
        steps: Integers,
        width: int,
        seeds: Seeds,
        training: bool,
        span: int,
    ) -> Iterator[StepSamples]:
        rows, sample_seeds, sizes = self._order(clients, width, seeds, training)
        windows = list(_windows(sizes, steps, width, span))
        parts = [part for _, part, _ in windows]
        gathered = self._gather(rows, sample_seeds if training else None, parts)
        for (step, part, counts), (inputs, targets) in zip(windows, gathered, strict=True):
            places = np.arange(len(inputs)).reshape(len(counts), -1)
            own_seeds = seeds[part[0]] + np.uint64(step)
            if training and self._augmentation is not None:
                for taken, batch in enumerate(inputs.unflatten(0, places.shape).split(width, 1)):
                    real = (counts - taken * width).clip(0, width)
                    active = np.s_[: np.count_nonzero(real)]
                    step_seeds = own_seeds[active] + np.uint64(taken)
                    self._augmentation.of_stack(batch[active], step_seeds, real[active])
            yield StepSamples(inputs, targets, places, counts, own_seeds)

    def _order(
        self, clients: Integers, width: int, seeds: Seeds, training: bool
    ) -> tuple[Integers, Seeds, Integers]:
        """Each client's rows of the store, `[clients, most]`, a seed for each, and the sizes.

        For training, a client's samples are shuffled by its seed, unless they make one batch.
        """
        starts, sizes = self.data.locate(clients)
        places = np.arange(sizes.max())
        positions = places
        if training and len(places) > width:
            keys = hashed(0, "shuffle", seeds[:, None], places)
            keys[sizes <= width] = places
            keys[places >= sizes[:, None]] = np.iinfo(np.uint64).max
            positions = np.argsort(keys, axis=1)
        positions = np.minimum(positions, sizes[:, None] - 1)
        rows = self.data.indices[starts[:, None] + positions]
        if self.has_fixed_samples:
            return rows, np.zeros_like(rows, np.uint64), sizes
        return rows, hashed(0, "sample", seeds[:, None], positions), sizes

    def _gather(
        self, rows: Integers, seeds: Seeds | None, parts: list[tuple[slice, slice]]
    ) -> Iterator[Collated]:
        """The samples of each of these parts of `rows`, one client's after another's."""
        return self.data.samples.batches(
            Request(rows[part].ravel(), None if seeds is None else seeds[part].ravel())
            for part in parts
        )


def _windows(
    sizes: Integers, steps: Integers, width: int, span: int
) -> Iterator[tuple[int, tuple[slice, slice], Integers]]:
    """For each `span` steps: the first, their part of the clients' rows, and each one's count."""
    ends = np.minimum(sizes, steps * width)
    for step in range(0, steps[0], span):
        first = step * width
        counts = np.minimum(ends[: np.count_nonzero(steps > step)] - first, span * width)
        yield step, np.s_[: len(counts), first : first + counts.max()], counts
