"""A client's bytes in a round: the tensors that the method has it get and send."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.stages.base import Outgoing

_FORM = {Tensor.__len__, Tensor.numel, Tensor.size, Tensor.dim, torch.zeros_like, torch.ones_like}
_PROPERTIES = (Tensor.shape, Tensor.dtype, Tensor.device)


class WatchedModel(Tensor):
    """The server's model, which notes whether its values are read.

    A client with a model of its own often does without it, and then need not download it.
    """

    _plain: Tensor
    was_read: bool

    @staticmethod
    def of(model: Tensor) -> "WatchedModel":
        watched = model.as_subclass(WatchedModel)
        watched._plain, watched.was_read = model, False
        return watched

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        owner = getattr(func, "__self__", None)
        reads = func not in _FORM and not any(owner is known for known in _PROPERTIES)

        def plain(watched: WatchedModel) -> Tensor:
            watched.was_read |= reads
            return watched._plain

        args, kwargs = tree_map_only(WatchedModel, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def bytes_down(broadcast: Broadcast, chunk: Assignment, needs_model: bool) -> int:
    shared = [broadcast.buffers.integers, *broadcast.extras.values()]
    shared += [broadcast.parameters] if needs_model else []
    shared += [broadcast.buffers.floats if chunk.own_floats is None else chunk.own_floats[0]]
    own = _row_bytes(chunk.addressed.values())
    return own + sum(tensor.nbytes for tensor in shared)


def bytes_up(outgoing: Outgoing) -> int:
    plain = [rows for name, rows in outgoing.send.items() if name not in outgoing.compressed]
    buffers = [rows for rows in (outgoing.floats, outgoing.integers) if rows is not None]
    return _row_bytes(plain + buffers) + sum(outgoing.compressed.values())


def _row_bytes(tensors: Iterable[Tensor]) -> int:
    return sum(rows.shape[1:].numel() * rows.dtype.itemsize for rows in tensors)
