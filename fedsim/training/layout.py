"""The one place that maps an `nn.Module` to flat vectors.

Trainable parameters make one vector, a tied one counted once. Float and integer buffers make a
vector each. Frozen parameters and constants are in none: they stay in the module and never travel.
"""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn


class Buffers(NamedTuple):
    floats: Tensor
    integers: Tensor

    def to(self, device: torch.device) -> "Buffers":
        return Buffers(self.floats.to(device), self.integers.to(device))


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


def copy_sharing_frozen(module: nn.Module) -> nn.Module:
    """A copy that takes no memory for frozen parameters, which may be a whole pretrained body."""
    shared = {
        id(value): nn.Parameter(value.data, requires_grad=False)
        for value in module.parameters()
        if type(value) is nn.Parameter and not value.requires_grad
    }
    return copy.deepcopy(module, shared)


class Layout:
    def __init__(self, module: nn.Module, dtype: torch.dtype, constants: Collection[str]) -> None:
        trainable: dict[str, Tensor] = {
            name: value for name, value in module.named_parameters() if value.requires_grad
        }
        buffers = {name: value for name, value in module.named_buffers() if name not in constants}
        floats = {name: value for name, value in buffers.items() if value.is_floating_point()}
        integers = {
            name: value
            for name, value in buffers.items()
            if not (value.is_floating_point() or value.is_complex())
        }
        self.dtype = dtype
        self.parameters = Packing.of(trainable, dtype)
        self.floats = Packing.of(floats, dtype)
        self.integers = Packing.of(integers, torch.int64)
        self.buffer_names = self.floats.names + self.integers.names

    def read(self, module: nn.Module) -> tuple[Tensor, Buffers]:
        """The module's present values."""
        parameters = [module.get_parameter(name).detach() for name in self.parameters.names]
        buffers = [module.get_buffer(name) for name in self.buffer_names]
        return self.parameters.join(parameters), self.join_buffers(buffers)

    def write(self, module: nn.Module, parameters: Tensor, buffers: Buffers) -> None:
        """Copy values into the module, which keeps its ties and its own types."""
        with torch.no_grad():
            for name, value in zip(
                self.parameters.names, self.parameters.split(parameters), strict=True
            ):
                module.get_parameter(name).copy_(value)
            values = self.floats.split(buffers.floats) + self.integers.split(buffers.integers)
            for name, value in zip(self.buffer_names, values, strict=True):
                module.get_buffer(name).copy_(value)

    def stack_buffers(self, buffers: Buffers, clients: int) -> list[Tensor]:
        floats = self.floats.stack(buffers.floats, clients)
        return floats + self.integers.stack(buffers.integers, clients)

    def join_buffers(self, tensors: Sequence[Tensor], leading: tuple[int, ...] = ()) -> Buffers:
        boundary = len(self.floats.names)
        return Buffers(
            self.floats.join(tensors[:boundary], leading),
            self.integers.join(tensors[boundary:], leading),
        )
