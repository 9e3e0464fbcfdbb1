"""Samples, and their division among clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fedsim.core.accelerators import memory_of, uploaded
from fedsim.core.randomness import Integers

IGNORE_INDEX = -100
"""The target that is not scored, as in PyTorch."""

_SHARE_OF_GPU = 4
_BLOCK_BYTES = 4 * 2**20

Seeds = NDArray[np.uint64]
InputChange = Callable[[Tensor, Integers], Tensor]
"""From some samples' inputs, which it must leave as they are, and their rows to new inputs."""


class Collated(NamedTuple):
    """A batch. Its inputs are a tensor, or a tuple or dict of the module's arguments."""

    inputs: Any
    targets: Tensor

    def map(self, change: Callable[[Tensor], Tensor]) -> "Collated":
        if isinstance(self.inputs, Tensor):
            return Collated(change(self.inputs), change(self.targets))
        return Collated(tree_map_only(Tensor, change, self.inputs), change(self.targets))

    def clone(self) -> "Collated":
        """For a module or a loss that may work in place."""
        return self.map(Tensor.clone)

    def leaves(self) -> list[Tensor]:
        return [value for value in tree_leaves(self) if isinstance(value, Tensor)]


class Request(NamedTuple):
    rows: Integers
    seeds: Seeds | None = None
    """For each row's random transforms. Without them, a row is the same each time."""


class SampleStore(ABC):
    """All that the engine asks of data: how many samples there are, and batches of them."""

    has_fixed_shapes = True
    """Whether all samples are known to have the same."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, index: slice | Integers) -> Self: ...

    @abstractmethod
    def batches(self, requests: Iterable[Request]) -> Iterator[Collated]:
        """A new batch for each request. Later ones may be loaded while the first is in use."""

    @abstractmethod
    def to(self, device: torch.device) -> "SampleStore": ...

    @abstractmethod
    def cast(self, dtype: torch.dtype) -> Self:
        """With all floats in this type."""

    @abstractmethod
    def relabelled(
        self, change: Callable[[Tensor], Tensor], rows: NDArray[np.bool_] | None = None
    ) -> Self:
        """With the targets of these rows, or of all, changed."""

    @abstractmethod
    def with_inputs(self, change: InputChange) -> Self:
        """For samples whose input is one tensor."""

    @property
    @abstractmethod
    def labels(self) -> Tensor:
        """What a partition sorts the samples by: as a rule, their targets."""

    @property
    @abstractmethod
    def sample_bytes(self) -> int: ...

    @abstractmethod
    def start_loading(self) -> None:
        """Call before any thread trains on these samples."""

    def whole(self) -> Collated:
        (batch,) = self.batches([Request(np.arange(len(self)))])
        return batch

    def in_memory(self) -> "Samples":
        """For samples whose input is one tensor of one shape."""
        return Samples(*self.whole())


@dataclass(frozen=True)
class Samples(SampleStore):
    """Two tensors in memory, which is the fastest store."""

    inputs: Tensor
    targets: Tensor

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.inputs, self.targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: slice | Integers) -> Self:
        if isinstance(index, slice):
            return self._changed(lambda values: values[index])
        rows = torch.as_tensor(index, device=self.inputs.device)
        return self._changed(lambda values: values.index_select(0, rows))

    def batches(self, requests: Iterable[Request]) -> Iterator[Collated]:
        for request in requests:
            rows = uploaded(request.rows, self.inputs.device)
            yield Collated(self.inputs.index_select(0, rows), self.targets.index_select(0, rows))

    def to(self, device: torch.device) -> "Samples":
        """Samples that would crowd a GPU stay here, and only their batches go there."""
        size = self.inputs.nbytes + self.targets.nbytes
        if device.type == "cuda" and size > memory_of(device) // _SHARE_OF_GPU:
            return _SentByBatch(self.inputs, self.targets, device)
        return Samples(*(values.to(device).contiguous() for values in self.tensors))

    def cast(self, dtype: torch.dtype) -> Self:
        return self._changed(lambda values: floats_as(dtype, values))

    def relabelled(
        self, change: Callable[[Tensor], Tensor], rows: NDArray[np.bool_] | None = None
    ) -> Self:
        return replace(self, targets=changed_rows(self.targets, change, rows))

    def with_inputs(self, change: InputChange) -> Self:
        size, rows = 1 + _BLOCK_BYTES // self.sample_bytes, np.arange(len(self))
        blocks = (slice(first, first + size) for first in range(0, len(self), size))
        return replace(self, inputs=torch.cat([change(self.inputs[b], rows[b]) for b in blocks]))

    @property
    def labels(self) -> Tensor:
        return self.targets

    @property
    def sample_bytes(self) -> int:
        return self.inputs[0].nbytes

    def start_loading(self) -> None:
        pass

    def in_memory(self) -> "Samples":
        return self

    def _changed(self, change: Callable[[Tensor], Tensor]) -> Self:
        return replace(self, inputs=change(self.inputs), targets=change(self.targets))


@dataclass(frozen=True)
class _SentByBatch(Samples):
    device: torch.device

    def batches(self, requests: Iterable[Request]) -> Iterator[Collated]:
        for batch in super().batches(requests):
            yield batch.map(lambda values: values.to(self.device))


def floats_as(dtype: torch.dtype, values: Tensor) -> Tensor:
    return values.to(dtype) if values.is_floating_point() else values


def changed_rows(
    values: Tensor, change: Callable[[Tensor], Tensor], rows: NDArray[np.bool_] | None
) -> Tensor:
    if rows is None:
        return change(values)
    values, chosen = values.clone(), np.flatnonzero(rows)
    values[chosen] = change(values[chosen])
    return values


@dataclass(frozen=True)
class ClientData:
    """Some clients' samples. Client `clients[k]` owns `indices[offsets[k]:offsets[k + 1]]`."""

    samples: SampleStore
    clients: Integers
    offsets: Integers
    indices: Integers
    held_out: dict[str, "ClientData"] = field(default_factory=dict)
    """The same clients' own `test` and `validation` parts, where they have them."""

    @classmethod
    def from_owners(cls, samples: SampleStore, owners: Integers, clients: int) -> "ClientData":
        offsets = np.concatenate([[0], np.bincount(owners, minlength=clients).cumsum()])
        return cls(samples, np.arange(clients), offsets, np.argsort(owners, kind="stable"))

    @property
    def sizes(self) -> Integers:
        return np.diff(self.offsets)

    def locate(self, clients: Integers) -> tuple[Integers, Integers]:
        """Where each client's run of `indices` starts, and its length."""
        rows = np.searchsorted(self.clients, clients)
        return self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]

    def rows_of(self, clients: Integers) -> tuple[Integers, Integers]:
        """Where these clients' samples are, one client's after another's, and how many each has."""
        starts, sizes = self.locate(clients)
        shifts = np.repeat(starts - (sizes.cumsum() - sizes), sizes)
        return self.indices[np.arange(len(shifts)) + shifts], sizes

    def share(self, clients: Integers) -> "ClientData":
        """A copy that holds these clients' samples and no others."""
        kept, sizes = self.rows_of(clients)
        offsets, own = np.concatenate([[0], sizes.cumsum()]), np.arange(len(kept))
        held_out = {split: part.share(clients) for split, part in self.held_out.items()}
        return ClientData(self.samples[kept], clients, offsets, own, held_out)

    def to(self, device: torch.device) -> "ClientData":
        return self.mapped(lambda samples: samples.to(device))

    def mapped(self, change: Callable[[SampleStore], SampleStore]) -> "ClientData":
        """With the samples of every part changed."""
        held_out = {split: part.mapped(change) for split, part in self.held_out.items()}
        return replace(self, samples=change(self.samples), held_out=held_out)
