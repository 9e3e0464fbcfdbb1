"""Surrogate gradients for ReLUs and max-pools.

A gradient jumps when a unit switches, so its derivative says nothing of the switches, which carry
much of the information. Here each gate keeps its exact value, and borrows the derivative of a
sigmoid or a softmax.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode


class _Gated(torch.autograd.Function):
    """x * gate, whose derivative is `slope`. The second derivative goes on through `slope`."""

    @staticmethod
    def forward(context: Any, values: Tensor, gate: Tensor, slope: Tensor) -> Tensor:
        context.save_for_backward(slope)
        return values * gate

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream * context.saved_tensors[0], None, None


class SoftGates(TorchFunctionMode):
    """`width` is that of the borrowed step, in deviations of the gate's inputs.

    With `exact_gradient` only second derivatives are soft. Without it, first derivatives are too.
    """

    def __init__(self, width: float, exact_gradient: bool = True) -> None:
        super().__init__()
        self._width, self._exact_gradient = width, exact_gradient

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Any = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func in (functional.relu, torch.relu, Tensor.relu) and args[0].requires_grad:
            result = self._relu(args[0])
            return args[0].copy_(result) if kwargs.get("inplace") else result
        if func is functional.max_pool2d and (side := _tile_side(*args, **kwargs)):
            return self._max_pool(args[0], side)
        return func(*args, **kwargs)

    def _relu(self, values: Tensor) -> Tensor:
        return self._gate(values, values > 0, torch.sigmoid(self._scaled(values)))

    def _max_pool(self, values: Tensor, side: int) -> Tensor:
        batch, channels, height, width = values.shape
        tiles = values.reshape(batch, channels, height // side, side, width // side, side)
        tiles = tiles.permute(3, 5, 0, 1, 2, 4).flatten(0, 1)
        largest = tiles == tiles.detach().amax(dim=0)
        first = largest & (largest.cumsum(dim=0, dtype=torch.uint8) == 1)  # PyTorch's rule for ties
        return self._gate(tiles, first, self._scaled(tiles).softmax(dim=0)).sum(dim=0)

    def _scaled(self, values: Tensor) -> Tensor:
        return values / (self._width * values.detach().std(correction=0) + 1e-12)

    def _gate(self, values: Tensor, exact: Tensor, soft: Tensor) -> Tensor:
        slope = soft - soft.detach() + exact if self._exact_gradient else soft
        result: Tensor = _Gated.apply(values, exact, slope)  # type: ignore[no-untyped-call]
        return result


def _tile_side(
    values: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    **_: Any,
) -> int | None:
    """The window's side, if the windows tile the image. Other pools keep their hard gates."""
    tiled = (
        isinstance(kernel_size, int)
        and stride in (None, kernel_size)
        and (padding, dilation) == (0, 1)
    )
    fits = tiled and values.dim() == 4 and not any(side % kernel_size for side in values.shape[2:])
    return kernel_size if fits else None
