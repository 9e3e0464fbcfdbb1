"""Everything that the clients still training hold, with a leading client axis."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from fedsim.core.accelerators import uploaded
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
    loss_sum: Tensor
    """Of the steps' batch losses."""
    lr: Tensor
    """One for all. A CUDA graph would keep a Python number for ever."""

    def __len__(self) -> int:
        return len(self.rows)

    def of(self, rows: Integers) -> "Stack":
        """These of its clients: views if they lie side by side, and copies otherwise."""
        if np.array_equal(rows, self.rows):
            return self
        return self._at(places_of(rows, self.rows, self.lr.device), rows)

    def first(self, count: int) -> "Stack":
        return self if count == len(self) else self._at(slice(count), self.rows[:count])

    def _at(self, places: slice | Tensor, rows: Integers) -> "Stack":
        chosen = self.mapped(lambda _, values: values[places] if values.dim() else values)
        return replace(chosen, rows=rows)

    def mapped(self, change: Callable[[Hashable, Tensor], Tensor]) -> "Stack":
        """With each tensor changed. The function also gets a key that tells them apart."""

        def changed(role: str, tensors: list[Tensor]) -> list[Tensor]:
            return [change((role, place), values) for place, values in enumerate(tensors)]

        return Stack(
            rows=self.rows,
            weights=changed("weights", self.weights),
            buffers=changed("buffers", self.buffers),
            moments=changed("moments", self.moments),
            curvature=None if self.curvature is None else change("curvature", self.curvature),
            offset=changed("offset", self.offset),
            loss_sum=change("loss_sum", self.loss_sum),
            lr=change("lr", self.lr),
        )

    @property
    def form(self) -> Hashable:
        """Which of the objective's terms it has."""
        return self.curvature is None, not self.offset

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


def places_of(rows: Integers, among: Integers, device: torch.device) -> slice | Tensor:
    """An index that picks `rows` from tensors whose rows are `among`."""
    order = np.argsort(among)
    places = order[np.searchsorted(among, rows, sorter=order)]
    if (np.diff(places) == 1).all():
        return slice(places[0], places[-1] + 1) if len(places) else slice(0)
    return uploaded(places, device)


def per_client(values: Tensor, like: Tensor) -> Tensor:
    """One number a client, shaped to multiply the stacked tensor `like`."""
    return values.view(-1, *[1] * (like.dim() - 1))


def norms(tensors: Sequence[Tensor]) -> Tensor:
    """Each client's Euclidean norm over all of `tensors`."""
    parts = [torch.linalg.vector_norm(t.reshape(len(t), -1), dim=1) for t in tensors]
    return torch.stack(parts).square().sum(dim=0).sqrt()
