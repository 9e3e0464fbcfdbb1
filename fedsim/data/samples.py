"""Samples, and their division among clients."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers


@dataclass(frozen=True)
class Samples:
    inputs: Tensor
    targets: Tensor

    @property
    def tensors(self) -> tuple[Tensor, Tensor]:
        return self.inputs, self.targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: slice | Integers) -> "Samples":
        return Samples(self.inputs[index], self.targets[index])

    def to(self, device: torch.device) -> "Samples":
        return Samples(self.inputs.to(device), self.targets.to(device))


@dataclass(frozen=True)
class ClientData:
    """Some clients' samples. Client `clients[k]` owns `indices[offsets[k]:offsets[k + 1]]`."""

    samples: Samples
    clients: Integers
    offsets: Integers
    indices: Integers

    @classmethod
    def from_owners(cls, samples: Samples, owners: Integers, clients: int) -> "ClientData":
        offsets = np.concatenate([[0], np.bincount(owners, minlength=clients).cumsum()])
        return cls(samples, np.arange(clients), offsets, np.argsort(owners, kind="stable"))

    @property
    def sizes(self) -> Integers:
        return np.diff(self.offsets)

    def locate(self, clients: Integers) -> tuple[Integers, Integers]:
        """Where each client's run of `indices` starts, and its length."""
        rows = np.searchsorted(self.clients, clients)
        return self.offsets[rows], self.offsets[rows + 1] - self.offsets[rows]

    def share(self, clients: Integers) -> "ClientData":
        """A copy that holds these clients' samples and no others."""
        starts, sizes = self.locate(clients)
        offsets = np.concatenate([[0], sizes.cumsum()])
        own = np.arange(offsets[-1])
        kept = self.indices[own + np.repeat(starts - offsets[:-1], sizes)]
        return ClientData(self.samples[kept], clients, offsets, own)

    def to(self, device: torch.device) -> "ClientData":
        return ClientData(self.samples.to(device), self.clients, self.offsets, self.indices)
