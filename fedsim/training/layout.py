"""The one place that maps an `nn.Module` to flat vectors.

Trainable parameters make one vector, a tied one counted once. Float and integer buffers make a
vector each. What training leaves alone is in none: it stays in the module and never travels.
"""

from collections.abc import Collection, Sequence
from copy import copy
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn

from fedsim.training.module_with_loss import ModuleWithLoss


class Buffers(NamedTuple):
    floats: Tensor
    integers: Tensor

    def to(self, device: torch.device) -> "Buffers":
        return Buffers(self.floats.to(device), self.integers.to(device))

    def to_vector(self) -> Tensor:
        """As a strategy gets them: all in one float64 vector, which holds either kind exactly."""
        device = (self.floats if self.floats.numel() else self.integers).device
        return torch.cat([part.to(device, torch.float64) for part in self], dim=-1)


@dataclass(frozen=True)
class Packing:
    """Named tensors laid end to end along a last axis; leading axes pass through."""

    names: tuple[str, ...]
    shapes: tuple[torch.Size, ...]
    dtypes: tuple[torch.dtype, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensors: dict[str, Tensor], dtype: torch.dtype) -> "Packing":
        shapes = tuple(tensor.shape for tensor in tensors.values())
        return cls(tuple(tensors), shapes, tuple(t.dtype for t in tensors.values()), dtype)

    def select(self, names: Collection[str]) -> "Packing":
        places = [place for place, name in enumerate(self.names) if name in names]
        shapes, dtypes = [self.shapes[p] for p in places], [self.dtypes[p] for p in places]
        return Packing(tuple(self.names[p] for p in places), (*shapes,), (*dtypes,), self.dtype)

    def mask(self, names: Collection[str]) -> Tensor:
        """Which coordinates belong to these tensors."""
        chosen = torch.tensor([name in names for name in self.names], dtype=torch.bool)
        sizes = torch.tensor([shape.numel() for shape in self.shapes], dtype=torch.int64)
        return chosen.repeat_interleave(sizes)

    @property
    def size(self) -> int:
        return sum(shape.numel() for shape in self.shapes)

    def split(self, flat: Tensor) -> list[Tensor]:
        """The tensors in `flat`, as views of it where the type allows."""
        if not self.names:
            return []
        pieces = flat.split([shape.numel() for shape in self.shapes], dim=-1)
        return [
            piece.view((*flat.shape[:-1], *shape)).to(dtype)
            for piece, shape, dtype in zip(pieces, self.shapes, self.dtypes, strict=True)
        ]

    def stack(self, flat: Tensor, clients: int) -> list[Tensor]:
        """A contiguous copy of each tensor for each client, from `[P]` or `[clients, P]`."""
        pieces = self.split(flat.expand(clients, -1))
        return [piece.clone(memory_format=torch.contiguous_format) for piece in pieces]

    def join(self, tensors: Sequence[Tensor], leading: tuple[int, ...] = ()) -> Tensor:
        if not tensors:
            return torch.empty((*leading, 0), dtype=self.dtype)
        return torch.cat([t.reshape((*leading, -1)).to(self.dtype) for t in tensors], dim=-1)


class Layout:
    def __init__(
        self, trainable: dict[str, Tensor], buffers: dict[str, Tensor], dtype: torch.dtype
    ) -> None:
        floats = {name: value for name, value in buffers.items() if value.is_floating_point()}
        integers = {name: value for name, value in buffers.items() if name not in floats}
        self.dtype = dtype
        self.parameters = Packing.of(trainable, dtype)
        self.floats = Packing.of(floats, dtype)
        self.integers = Packing.of(integers, torch.int64)

    @property
    def buffer_names(self) -> tuple[str, ...]:
        return self.floats.names + self.integers.names

    def select(self, names: Collection[str]) -> "Layout":
        """The layout of these parameters and buffers alone."""
        part = copy(self)
        packings = self.parameters, self.floats, self.integers
        part.parameters, part.floats, part.integers = (p.select(names) for p in packings)
        return part

    def read(self, module: nn.Module) -> tuple[Tensor, Buffers]:
        """The module's present values."""
        parameters = [_tensor(module, name).detach() for name in self.parameters.names]
        buffers = [_tensor(module, name).detach() for name in self.buffer_names]
        return self.parameters.join(parameters), self.join_buffers(buffers)

    @torch.no_grad()
    def write(self, module: nn.Module, parameters: Tensor, buffers: Buffers) -> None:
        """Copy values into the module, which keeps its ties and its own types."""
        values = self.parameters.split(parameters) + self.split_buffers(buffers)
        for name, value in zip(self.parameters.names + self.buffer_names, values, strict=True):
            _tensor(module, name).copy_(value)

    def split_buffers(self, buffers: Buffers) -> list[Tensor]:
        return self.floats.split(buffers.floats) + self.integers.split(buffers.integers)

    def buffers_from(self, vector: Tensor) -> Buffers:
        """Undo `Buffers.to_vector`. Counters that were averaged meanwhile are rounded."""
        sizes = [self.floats.size, self.integers.size]
        if vector.shape[-1:] != (sum(sizes),):
            raise ValueError(
                f"buffers must have {sum(sizes)} columns, and have the shape {list(vector.shape)}"
            )
        floats, integers = vector.detach().split(sizes, dim=-1)
        return Buffers(floats.to(self.dtype), integers.round().long())

    def stack_buffers(self, buffers: Buffers, clients: int) -> list[Tensor]:
        floats = self.floats.stack(buffers.floats, clients)
        return floats + self.integers.stack(buffers.integers, clients)

    def join_buffers(self, tensors: Sequence[Tensor], leading: tuple[int, ...] = ()) -> Buffers:
        boundary = len(self.floats.names)
        return Buffers(
            self.floats.join(tensors[:boundary], leading),
            self.integers.join(tensors[boundary:], leading),
        )


def _tensor(module: nn.Module, name: str) -> Tensor:
    value: Tensor = (
        module.tensor(name) if isinstance(module, ModuleWithLoss) else attrgetter(name)(module)
    )
    return value
