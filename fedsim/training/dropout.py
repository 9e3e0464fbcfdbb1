"""Dropout whose masks are a hash of the client's step, so that every back end draws the same.

The n-th dropout call of a step has the key `hashed(n, "dropout", seed)`. Whether it keeps a value
depends on that key and on the value's place in the mask, counted row by row.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count
from types import FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from fedsim.core.accelerators import uploaded
from fedsim.core.randomness import hashed
from fedsim.data.samples import Seeds

PURPOSE = "dropout"
# Multipliers and shifts: the golden ratio, and then Wellons's `lowbias32`.
MASK_ROUNDS = (0x9E3779B1, 16), (0x7FEB352D, 15), (0x846CA68B, 16)
MASK_BITS = 24

# Those that drop whole channels, with the number of axes of their batches.
_OF_CHANNELS = {functional.dropout1d: 3, functional.dropout2d: 4, functional.dropout3d: 5}
# PyTorch's function, but not handing itself to our mode again, which then sees its dropout.
_OPEN_ATTENTION = FunctionType(
    functional.multi_head_attention_forward.__code__,
    vars(functional) | {"has_torch_function": lambda _: False},
    argdefs=functional.multi_head_attention_forward.__defaults__,
)


def threshold_and_scale(rate: float) -> tuple[int, float]:
    """A value is kept, times the scale, if its random bits reach the threshold."""
    return round(rate * 2**MASK_BITS), 1 / (1 - rate) if rate < 1 else 0.0


class MaskKeys:
    """The keys of some clients' dropout calls in one step."""

    def __init__(self, seeds: Seeds) -> None:
        self.seeds = seeds
        self._of_calls: dict[tuple[int, torch.device], Tensor] = {}

    def renew(self, seeds: Seeds) -> None:
        """Write another step's keys to the same memory, which is where a CUDA graph reads them."""
        self.seeds = seeds
        for (call, device), halves in self._of_calls.items():
            halves.copy_(self._halves(call, device))

    def _halves(self, call: int, device: torch.device) -> Tensor:
        keys = hashed(call, PURPOSE, self.seeds.ravel())
        halves = np.stack([keys, keys >> np.uint64(32), 0 * keys])
        return uploaded(halves.astype(np.uint32).view(np.int32), device)

    def masks(self, call: int, rate: float, shape: Sequence[int], like: Tensor) -> Tensor:
        """`[seeds, *shape]` of zeros and of 1 / (1 - rate), with the type and device of `like`."""
        if (place := (call, like.device)) not in self._of_calls:
            self._of_calls[place] = self._halves(*place)
        bits = torch.arange(math.prod(shape), dtype=torch.int32, device=like.device)
        for half, (factor, shift) in zip(self._of_calls[place], MASK_ROUNDS, strict=True):
            bits = (bits ^ half[:, None]).mul_(int(np.uint32(factor).view(np.int32)))
            bits ^= _shifted(bits, shift)
        threshold, scale = threshold_and_scale(rate)
        is_kept = _shifted(bits, 32 - MASK_BITS) >= threshold
        return is_kept.to(like.dtype).mul_(scale).view(len(bits), *shape)


def _shifted(bits: Tensor, shift: int) -> Tensor:
    """With zeros shifted in."""
    return (bits >> shift).bitwise_and_(2 ** (32 - shift) - 1)


class HashedDropout(TorchFunctionMode):
    """Replaces PyTorch's dropout, also that of attention, in one forward pass.

    The pass is that of the client at `row` of `keys`; under `vmap`, `row` is a batched tensor.
    Without keys nothing is dropped.
    """

    def __init__(self, keys: MaskKeys | None, row: Tensor | int = 0) -> None:
        super().__init__()
        self._keys, self._row, self._calls = keys, row, count()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is functional.dropout:
            return self._dropout(args[0], args[0].shape, **kwargs)
        if func in _OF_CHANNELS and _OF_CHANNELS[func] == args[0].dim():
            return self._dropout(
                args[0], (*args[0].shape[:2], *[1] * (args[0].dim() - 2)), **kwargs
            )
        if func is functional.scaled_dot_product_attention:
            return self._attention(*args, **kwargs)
        if func is functional.multi_head_attention_forward:
            with self:
                return _OPEN_ATTENTION(*args, **kwargs)
        return func(*args, **kwargs)

    def _dropout(
        self,
        x: Tensor,
        shape: Sequence[int],
        p: float,
        training: bool = True,
        inplace: bool = False,
    ) -> Tensor:
        if not 0 <= p <= 1:
            raise ValueError(f"dropout probability has to be between 0 and 1, but got {p}")
        if self._keys is None or not (training and p):
            return x
        every, row = self._keys.masks(next(self._calls), p, shape, x), self._row
        # Under `torch.func.grad`, plain indexing would try to read the tensor's value.
        mask = every.index_select(0, row[None])[0] if isinstance(row, Tensor) else every[row]
        return x.mul_(mask) if inplace else x * mask

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        given = query, key, value, attn_mask
        if not dropout_p or options.get("enable_gqa"):
            return functional.scaled_dot_product_attention(*given, dropout_p, is_causal, **options)
        if attn_mask is not None and attn_mask.dtype == torch.bool:
            attn_mask = query.new_zeros(attn_mask.shape).masked_fill(~attn_mask, -math.inf)
        # PyTorch's plain form also gives the weights, by its own rules for masks.
        _, weights = torch._scaled_dot_product_attention_math(
            query, key, value, attn_mask, 0.0, is_causal, **options
        )
        return self._dropout(weights, weights.shape, dropout_p) @ value
