"""Keeping a loss's class weights in a batch of one sample, where a weighted mean cancels them."""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fedsim.training.model import Model
from fedsim.training.probing.operations import WEIGHTED_MEAN, is_weighted_mean

_signature = cache(inspect.signature)


def kept_class_weights(model: Model) -> AbstractContextManager[object]:
    return _FixedDivisor() if WEIGHTED_MEAN in model.traits.operations else nullcontext()


class _FixedDivisor(TorchFunctionMode):
    """PyTorch divides sum_i w_i l_i by sum_i w_i. Here each target adds one constant to that.

    The divisor may not depend on other samples, or clipping would not bound a sample's effect. The
    constant is the weights' harmonic mean: a target's expected weight where the weights balance the
    classes. So, as in PyTorch, their scale does not matter, and equal weights change nothing.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if not is_weighted_mean(func, args, kwargs):
            return func(*args, **kwargs)
        given = _signature(func).bind(*args, **kwargs).arguments
        total = func(**given | {"reduction": "sum"})
        scored = (given["target"] != given["ignore_index"]).sum()
        return total / (scored * _harmonic_mean(given["weight"]))


def _harmonic_mean(weights: Tensor) -> Tensor:
    """Of the classes that count at all."""
    counts = weights > 0
    return counts.sum() / weights.reciprocal().where(counts, 0).sum()
