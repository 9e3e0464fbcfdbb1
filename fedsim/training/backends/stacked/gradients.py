"""Gradients of a stack of clients, in forms that need not be written out."""

from typing import NamedTuple

import torch
from torch import Tensor


class Product(NamedTuple):
    """A dense layer's gradient, `left @ right`, left unmultiplied so that SGD need not store it."""

    left: Tensor
    right: Tensor


Gradient = Tensor | Product


def dense(gradient: Gradient) -> Tensor:
    return torch.bmm(*gradient) if isinstance(gradient, Product) else gradient


def add_to(target: Tensor, gradient: Gradient, factor: float) -> Tensor:
    if isinstance(gradient, Product):
        return target.baddbmm_(*gradient, alpha=factor)
    return target.add_(gradient, alpha=factor)
