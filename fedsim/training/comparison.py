"""Comparing a fast path's results with those of plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedsim.training.layout import Buffers, Layout

Results = dict[str, Tensor]

# The largest difference allowed: as a share of a tensor's own norm, and of all its kind's.
_TOLERANCES = {torch.float64: (1e-7, 1e-10), torch.float32: (1e-3, 1e-5)}
_ROUNDINGS = 2


def failure(action: Callable[[], object]) -> str | None:
    """The first sentence of the exception that `action` raises, if it does."""
    try:
        action()
    except Exception as error:
        return str(error).partition("\n")[0].partition(". ")[0][:160] or type(error).__name__
    return None


def first_difference(
    found: Results, wanted: Results, slack: float = 1, starts: Results | None = None
) -> str | None:
    """A tensor that should be zero holds rounding errors, which are judged by its kind's norm.

    One that is a change from its entry in `starts` also holds the rounding errors of that.
    """
    norms = {name: float(value.norm()) for name, value in wanted.items()}
    for name, value in wanted.items():
        own, shared = _TOLERANCES[value.dtype]
        kind = name.partition("'")[0]
        largest = max(norm for other, norm in norms.items() if other.startswith(kind))
        allowed = slack * (own * norms[name] + shared * largest)
        if starts and name in starts:
            allowed += _ROUNDINGS * torch.finfo(value.dtype).eps * float(starts[name].norm())
        if not float((found[name] - value).norm()) <= allowed:
            return name
    return None


def named(kind: str, layout: Layout, flat: Tensor) -> Results:
    parts = zip(layout.parameters.names, layout.parameters.split(flat), strict=True)
    return {f"the {kind} of '{name}'": value for name, value in parts}


def named_buffers(layout: Layout, buffers: Buffers) -> Results:
    """A mask may hold infinities, which are compared as zeros."""
    parts = zip(layout.buffer_names, layout.split_buffers(buffers), strict=True)
    return {f"the buffer '{n}'": value.to(layout.dtype).nan_to_num(0, 0, 0) for n, value in parts}
