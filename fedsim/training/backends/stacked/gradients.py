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


def subtract_from(target: Tensor, gradient: Gradient, factor: Tensor) -> None:
    if isinstance(gradient, Product):
        target.baddbmm_(gradient.left * factor, gradient.right, alpha=-1)
    else:
        target.addcmul_(gradient, factor, value=-1)
