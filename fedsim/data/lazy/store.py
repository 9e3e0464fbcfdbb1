"""Some of a `Dataset`'s samples, which are asked for again whenever a batch needs them."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import tee
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.lazy.reader import Reader
from fedsim.data.samples import Collated, InputChange, Request, SampleStore, changed_rows, floats_as

# From a batch and its samples' indices in the `Dataset` to a batch.
_Step = Callable[[Collated, Integers], Collated]


@dataclass(frozen=True)
class LazySamples(SampleStore):
    reader: Reader
    indices: Integers
    known_labels: Tensor
    mean_bytes: int
    checksum: int
    """Of the whole `Dataset`."""
    has_fixed_shapes: bool = False
    steps: tuple[_Step, ...] = ()

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: slice | Integers) -> Self:
        return replace(self, indices=self.indices[index], known_labels=self.known_labels[index])

    def batches(self, requests: Iterable[Request]) -> Iterator[Collated]:
        sent, answered = tee(Request(self.indices[rows], seeds) for rows, seeds in requests)
        for batch, request in zip(self.reader.batches(sent), answered, strict=True):
            for step in self.steps:
                batch = step(batch, request.rows)
            yield batch

    def mapped(self, change: Callable[[Collated], Collated]) -> Self:
        return replace(self, steps=(*self.steps, lambda batch, _: change(batch)))

    def padded(self, name: str, fill: int | None) -> Self:
        """With the input of this name padded with `fill`, if that is given."""
        collation = self.reader.collation
        if fill is None or fill == collation.padding.get(name, 0):
            return self
        collation = replace(collation, padding={**collation.padding, name: fill})
        return replace(self, reader=replace(self.reader, collation=collation, _loader=None))

    def to(self, device: torch.device) -> Self:
        return self.mapped(lambda batch: batch.map(lambda values: values.to(device)))

    def cast(self, dtype: torch.dtype) -> Self:
        return self.mapped(lambda batch: batch.map(lambda values: floats_as(dtype, values)))

    def relabelled(
        self, change: Callable[[Tensor], Tensor], rows: NDArray[np.bool_] | None = None
    ) -> Self:
        chosen = np.zeros(len(self.reader.dataset), np.bool_)
        chosen[self.indices] = True if rows is None else rows

        def step(batch: Collated, indices: Integers) -> Collated:
            return batch._replace(targets=changed_rows(batch.targets, change, chosen[indices]))

        # Where targets are for each position, the labels are not they.
        is_each = self[:1].whole().targets.shape[1:] == self.known_labels.shape[1:]
        labels = changed_rows(self.known_labels, change, rows) if is_each else self.known_labels
        return replace(self, steps=(*self.steps, step), known_labels=labels)

    def with_inputs(self, change: InputChange) -> Self:
        row_of = np.zeros(len(self.reader.dataset), np.int64)
        row_of[self.indices] = np.arange(len(self))

        def step(batch: Collated, indices: Integers) -> Collated:
            return batch._replace(inputs=change(batch.inputs, row_of[indices]))

        return replace(self, steps=(*self.steps, step))

    @property
    def labels(self) -> Tensor:
        return self.known_labels

    @property
    def sample_bytes(self) -> int:
        return self.mean_bytes

    def start_loading(self) -> None:
        self.reader.start_loading()
