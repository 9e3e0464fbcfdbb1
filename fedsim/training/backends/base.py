"""The interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fedsim.training.batches import Batch
from fedsim.training.model import Model


class Product(NamedTuple):
    """A dense layer's gradient, `left @ right`, left unmultiplied so that SGD need not store it."""

    left: Tensor
    right: Tensor


Gradient = Tensor | Product


def dense(gradient: Gradient) -> Tensor:
    return torch.bmm(*gradient) if isinstance(gradient, Product) else gradient


def add_to(target: Tensor, gradient: Gradient, factor: float) -> None:
    if isinstance(gradient, Product):
        target.baddbmm_(*gradient, alpha=factor)
    else:
        target.add_(gradient, alpha=factor)


def differentiate(loss: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    """Gradients that are dense, and zero for a parameter that the loss does not use."""
    gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
    return [gradient.to_dense() for gradient in gradients]


class Backend(ABC):
    def __init__(self, model: Model) -> None:
        self.model = model

    @abstractmethod
    def gradients(
        self, weights: list[Tensor], buffers: list[Tensor], batch: Batch
    ) -> tuple[Tensor, Sequence[Gradient]]:
        """Each client's mean loss on its batch, and that loss's gradient for each weight.

        Every tensor has a leading client axis. `buffers` are updated in place.
        """
