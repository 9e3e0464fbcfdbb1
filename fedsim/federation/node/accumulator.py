"""Adding up a node's updates chunk by chunk, so that memory follows the chunk."""

import math
from collections.abc import Collection, Iterable
from dataclasses import replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import Report
from fedsim.federation.stages.base import Outgoing
from fedsim.training.backends.compiled.summed import Summed
from fedsim.training.layout import Buffers

_ARRAYS = {"clients": np.int64, "sizes": np.int64, "accepted": np.bool_, "late": np.bool_}
_PIECE = 2**18
_NO_INTEGERS = torch.empty(0, dtype=torch.int64)


class UpdateAccumulator:
    """Sums a chunk in at least float32, and the chunks in float64."""

    def __init__(self, sent: Buffers, keep_singles: bool, single_buffers: bool) -> None:
        self._sent = sent
        self._keep_singles = keep_singles
        self._single_buffers = single_buffers
        self._chunks: list[Report] = []
        self._totals: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}
        self._floats = torch.zeros((), dtype=torch.float64)

    def summed(
        self,
        clients: Integers,
        outgoing: Outgoing,
        kept: Collection[Tensor],
        late: NDArray[np.bool_],
    ) -> Report:
        """One chunk's report, with sums in place of means. Several threads may call this at once.

        Rows that are late or not finite are left out.
        """
        sizes, sent, floats = outgoing.weights, self._sent.floats, outgoing.floats
        rows = list(outgoing.send.values())
        if floats is not None:
            floats = floats.to(sent)
            # An unchanged buffer may hold infinities, as an attention mask does.
            rows.append(torch.where(floats == sent, 0, floats - sent) if sent.numel() else floats)
        accepted = ~late
        sums = [_weighted_sum(values, sizes * accepted) for values in rows]
        # A sum is finite only if every term is, so as a rule no single row needs a look.
        if not all(math.isfinite(tensor.detach().sum()) for tensor in [*sums, *kept]):
            accepted = accepted & _finite_rows([*rows, *kept])
            sums = [_weighted_sum(v[np.flatnonzero(accepted)], sizes[accepted]) for v in rows]
        good, send = rows_where(accepted), outgoing.send if accepted.any() else {}
        work, logs = (
            {n: v.detach().reshape(len(clients)).to("cpu", torch.float64) for n, v in own.items()}
            for own in (outgoing.work, outgoing.log)
        )
        integers, own_floats, own_integers = _NO_INTEGERS, None, None
        if outgoing.integers is not None and accepted.any():
            integers = outgoing.integers.cpu()[good].amax(dim=0)
            own_integers = outgoing.integers[good].cpu() if self._single_buffers else None
        if floats is not None and self._single_buffers:
            own_floats, floats = floats[good].cpu(), None
        return Report(
            *(clients, sizes, accepted, late, work, logs),
            means=dict(zip(send, sums, strict=False)),
            singles={name: v[good].cpu() for name, v in send.items() if self._keep_singles},
            buffers=Buffers(torch.zeros(()) if floats is None else sums[-1], integers),
            attachments=outgoing.attachments,
            own_floats=own_floats,
            own_integers=own_integers,
        )

    def add(self, chunk: Report) -> None:
        """In the order of the chunks, which decides the rounding."""
        for name, value in chunk.means.items():
            self._dtypes[name] = value.dtype
            if name in self._totals:
                _add_in_pieces(self._totals[name], value)
            else:
                self._totals[name] = value.double().contiguous()
        if chunk.accepted.any():
            self._floats = self._floats + chunk.buffers.floats.double()
        self._chunks.append(replace(chunk, means={}))

    def report(self) -> Report:
        """Call it once, at the end."""
        chunks, counted = self._chunks, [chunk for chunk in self._chunks if chunk.accepted.any()]
        clients, sizes, accepted, late = (
            np.concatenate([np.empty(0, kind), *(getattr(chunk, name) for chunk in chunks)])
            for name, kind in _ARRAYS.items()
        )
        weight = max(int(sizes[accepted].sum()), 1)
        integers = torch.stack([chunk.buffers.integers for chunk in counted] or [_NO_INTEGERS])
        floats = (self._floats / weight).to(counted[0].buffers.floats if counted else torch.float32)
        return Report(
            *(clients, sizes, accepted, late),
            work=_joined(chunk.work for chunk in chunks),
            logs=_joined(chunk.logs for chunk in chunks),
            means={n: total.div_(weight).to(self._dtypes[n]) for n, total in self._totals.items()},
            singles=_joined(chunk.singles for chunk in chunks),
            buffers=Buffers(floats, integers.amax(dim=0)),
            attachments={name: value for c in chunks for name, value in c.attachments.items()},
            own_floats=_stacked(chunk.own_floats for chunk in counted),
            own_integers=_stacked(chunk.own_integers for chunk in counted),
        )


def rows_where(chosen: NDArray[np.bool_]) -> slice | Integers:
    """A slice if it is all of them, which copies nothing."""
    return slice(None) if chosen.all() else np.flatnonzero(chosen)


def _add_in_pieces(total: Tensor, values: Tensor) -> None:
    """On a CPU, PyTorch would first copy all of `values` to the precision of `total`."""
    size = _PIECE if total.is_cpu else total.numel() + 1
    for own, more in zip(total.view(-1).split(size), values.reshape(-1).split(size), strict=True):
        own += more


def _weighted_sum(rows: Tensor, sizes: Integers) -> Tensor:
    if isinstance(rows, Summed) and (known := rows.known_sum(sizes)) is not None:
        return known
    dtype = torch.promote_types(rows.dtype, torch.float32)
    factors = torch.from_numpy(sizes).to(rows.device, dtype)
    return (factors @ rows.detach().to(dtype).reshape(len(rows), rows.shape[1:].numel())).view(
        rows.shape[1:]
    )


def _joined(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    filled = [part for part in parts if part]
    if len(filled) == 1:
        return filled[0]
    return {
        name: torch.cat([part[name] for part in filled]) for name in (filled[0] if filled else ())
    }


def _stacked(parts: Iterable[Tensor | None]) -> Tensor | None:
    present = [rows for rows in parts if rows is not None]
    return torch.cat(present) if present else None


def _finite_rows(tensors: Iterable[Tensor]) -> NDArray[np.bool_]:
    sums = [rows.detach().unsqueeze(-1).flatten(1).sum(dim=1).isfinite() for rows in tensors]
    return torch.stack([finite.cpu() for finite in sums]).all(dim=0).numpy()
