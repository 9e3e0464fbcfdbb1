"""Everything that the clients still training hold, with a leading client axis."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from fedsim.core.randomness import Integers


@dataclass(frozen=True)
class Stack:
    rows: Integers
    """Each client's position in its cohort."""
    weights: list[Tensor]
    buffers: list[Tensor]
    moments: list[Tensor]
    """The optimiser's state, for the weights that are trained."""
    curvature: Tensor | None
    offset: list[Tensor]
    """With `curvature`, the gradient `curvature * weight + offset` of the objective's own terms."""

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: slice | Integers) -> "Stack":
        """Some of the clients: views for a slice, copies otherwise."""
        return Stack(
            self.rows[index],
            [weight[index] for weight in self.weights],
            [buffer[index] for buffer in self.buffers],
            [moment[index] for moment in self.moments],
            None if self.curvature is None else self.curvature[index],
            [offset[index] for offset in self.offset],
        )

    def first(self, count: int) -> "Stack":
        return self if count == len(self) else self[:count]

    def part(self, chosen: Sequence[bool]) -> "Stack":
        """With only these of the weights, and not copied."""
        weights, offset = (list(compress(own, chosen)) for own in (self.weights, self.offset))
        return replace(self, weights=weights, offset=offset)

    def with_terms(self, gradients: Sequence[Tensor]) -> list[Tensor]:
        """The objective's gradient, given the data's."""
        totals = list(gradients)
        if self.curvature is not None:
            totals = [
                torch.addcmul(total, per_client(self.curvature, weight), weight)
                for total, weight in zip(totals, self.weights, strict=True)
            ]
        if self.offset:
            totals = [total + offset for total, offset in zip(totals, self.offset, strict=True)]
        return totals


def per_client(values: Tensor, like: Tensor) -> Tensor:
    """One number a client, shaped to multiply the stacked tensor `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each client's Euclidean norm over all of `tensors`."""
    parts = [torch.linalg.vector_norm(t.reshape(len(t), -1), dim=1) for t in tensors]
    return torch.stack(parts).square().sum(dim=0).sqrt()
