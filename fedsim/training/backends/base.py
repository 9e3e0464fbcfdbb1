"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.randomness import Integers
from fedsim.training import stack
from fedsim.training.batches import Batch
from fedsim.training.model import Model


class Product(NamedTuple):
    """A dense layer's gradient, `left @ right`, left unmultiplied so that SGD need not store it."""

    left: Tensor
    right: Tensor


class Rows(NamedTuple):
    """A gradient of `size` rows that is zero outside these `places`, `[clients, batch]`."""

    places: Tensor
    values: Tensor
    size: int


Gradient = Tensor | Product | Rows


def dense(gradient: Gradient) -> Tensor:
    if isinstance(gradient, Rows):
        clients, _, columns = gradient.values.shape
        return add_to(gradient.values.new_zeros(clients, gradient.size, columns), gradient, 1)
    return torch.bmm(*gradient) if isinstance(gradient, Product) else gradient


def add_to(target: Tensor, gradient: Gradient, factor: float) -> Tensor:
    if isinstance(gradient, Rows):
        places = gradient.places[..., None].expand_as(gradient.values)
        return target.scatter_add_(1, places, factor * gradient.values)
    if isinstance(gradient, Product):
        return target.baddbmm_(*gradient, alpha=factor)
    return target.add_(gradient, alpha=factor)


def differentiate(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Gradients that are dense, and zero for a parameter that the loss does not use."""
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


class Backend(ABC):
    starts_with_matrix = False
    """Whether the first weight multiplies the inputs, and `beyond_matrix` works."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.bytes_per_example = model.traits.bytes_per_example

    def settings(self) -> AbstractContextManager[object]:
        """What must hold, in the whole process, while this back end is at work."""
        return nullcontext()

    def beyond_matrix(
        self, outputs: Tensor, weights: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor, list[Gradient]]:
        """From the first layer's outputs: the losses, its error, and the other gradients."""
        raise NotImplementedError

    def norms(self, rows: Integers, gradients: Sequence[Tensor]) -> Tensor:
        """The norm of each gradient, for the clients at these `rows` of the chunk."""
        return stack.norms(gradients)

    @abstractmethod
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """Each client's mean loss on its batch, and that loss's gradient for each weight.

        Every tensor has a leading client axis. `buffers` are updated in place.
        """
