"""A client's bytes in a round: the tensors in the messages that it gets and sends."""

from collections.abc import Iterable

from torch import Tensor

from fedsim.federation.messages import Assignment, Broadcast
from fedsim.federation.stages.base import Outgoing


def bytes_down(broadcast: Broadcast, assignment: Assignment) -> int:
    shared = [broadcast.parameters, *broadcast.buffers, *broadcast.extras.values()]
    own = [*assignment.addressed.values(), assignment.own_floats]
    return sum(tensor.nbytes for tensor in shared) + _row_bytes(own)


def bytes_up(outgoing: Outgoing) -> int:
    plain = [rows for name, rows in outgoing.send.items() if name not in outgoing.compressed]
    return _row_bytes([*plain, outgoing.floats, outgoing.integers]) + sum(
        outgoing.compressed.values()
    )


def _row_bytes(tensors: Iterable[Tensor | None]) -> int:
    return sum(rows.shape[1:].numel() * rows.dtype.itemsize for rows in tensors if rows is not None)
