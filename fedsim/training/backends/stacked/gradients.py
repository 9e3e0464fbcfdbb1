"""Gradients of a stack of clients, in forms that need not be written out."""

from typing import NamedTuple

import torch
from torch import Tensor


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
