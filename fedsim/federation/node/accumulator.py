"""Adding up a node's updates chunk by chunk, so that memory follows the chunk."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.federation.messages import OWN_BUFFERS, STRATEGY_LOG, Report
from fedsim.federation.stages.base import Outgoing
from fedsim.training.backends.fused.factored import Factored
from fedsim.training.layout import Buffers

_FLOATS = "fedsim.floats"
_NO_INTEGERS = torch.empty(0, dtype=torch.int64)


@dataclass(frozen=True)
class Count:
    """One chunk's part of a report."""

    clients: Integers
    sizes: Integers
    accepted: NDArray[np.bool_]
    logs: dict[str, Tensor]
    sums: dict[str, Tensor]
    """Over the accepted clients, each times its samples."""
    singles: dict[str, Tensor]
    integers: Tensor
    attachments: dict[str, Tensor]

    @property
    def good(self) -> slice | Integers:
        return slice(None) if self.accepted.all() else np.flatnonzero(self.accepted)


class Tally:
    """Sums a chunk in at least float32, and the chunks in float64."""

    def __init__(self, sent: Buffers, keep_singles: bool, own_buffers: bool) -> None:
        self._sent = sent
        self._keep_singles = keep_singles
        self._own_buffers = own_buffers
        self._counts: list[Count] = []
        self._totals: dict[str, Tensor] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def count(
        self,
        clients: Integers,
        outgoing: Outgoing,
        kept: Collection[Tensor],
        in_time: NDArray[np.bool_],
    ) -> Count:
        """Rows that are late or not finite are left out. Several threads may count at once."""
        sizes, summed = outgoing.weights, dict(outgoing.send)
        singles = dict(summed) if self._keep_singles else {}
        if outgoing.floats is not None:
            floats, sent = outgoing.floats.to(self._sent.floats), self._sent.floats
            # An unchanged buffer may hold infinities, as an attention mask does.
            summed[_FLOATS] = torch.where(floats == sent, 0, floats - sent)
            singles |= {OWN_BUFFERS: floats} if self._own_buffers else {}
        sums = {name: _weighted_sum(rows, sizes * in_time) for name, rows in summed.items()}
        accepted = in_time
        # A sum is finite only if every term is, so as a rule no single row needs a look.
        if not all(tensor.sum().isfinite() for tensor in [*sums.values(), *kept]):
            accepted = in_time & _finite_rows([*summed.values(), *kept])
            rows = np.flatnonzero(accepted)
            sums = {name: _weighted_sum(v[rows], sizes[rows]) for name, v in summed.items()}
        good = slice(None) if accepted.all() else np.flatnonzero(accepted)
        if not accepted.any():
            singles, sums = {}, {}
        logs = outgoing.work | {STRATEGY_LOG + name: v for name, v in outgoing.log.items()}
        logs = {
            n: v.detach().reshape(len(clients)).to("cpu", torch.float64) for n, v in logs.items()
        }
        singles = {name: rows[good].cpu() for name, rows in singles.items()}
        integers = (
            _NO_INTEGERS.expand(len(clients), 0) if outgoing.integers is None else outgoing.integers
        )
        return Count(
            clients,
            sizes,
            accepted,
            logs,
            sums,
            singles,
            integers.cpu()[good],
            outgoing.attachments,
        )

    def add(self, count: Count) -> None:
        """In the order of the chunks, which decides the rounding."""
        for name in list(count.sums):
            value = count.sums.pop(name)
            self._dtypes[name] = value.dtype
            if name in self._totals:
                self._totals[name] += value
            else:
                self._totals[name] = value.double()
        self._counts.append(count)

    def report(self) -> Report:
        counts = self._counts
        clients = np.concatenate([np.empty(0, np.int64), *(count.clients for count in counts)])
        sizes = np.concatenate([np.empty(0, np.int64), *(count.sizes for count in counts)])
        accepted = np.concatenate([np.empty(0, np.bool_), *(count.accepted for count in counts)])
        weight = max(int(sizes[accepted].sum()), 1)
        means = {
            name: (total / weight).to(self._dtypes[name]) for name, total in self._totals.items()
        }
        integers = (
            torch.cat([c.integers for c in counts]).amax(dim=0) if accepted.any() else _NO_INTEGERS
        )
        return Report(
            clients=clients,
            sizes=sizes,
            accepted=accepted,
            logs=_joined(count.logs for count in counts),
            buffers=Buffers(means.pop(_FLOATS, torch.zeros(())), integers),
            means=means,
            singles=_joined(count.singles for count in counts),
            attachments={name: value for c in counts for name, value in c.attachments.items()},
        )


def _weighted_sum(rows: Tensor, sizes: Integers) -> Tensor:
    dtype = torch.promote_types(rows.dtype, torch.float32)
    factors = torch.from_numpy(sizes).to(rows.device, dtype)
    if isinstance(rows, Factored):
        return rows.weighted_sum(factors)
    total: Tensor = torch.tensordot(factors, rows.detach().to(dtype), dims=1)
    return total


def _joined(parts: Iterable[dict[str, Tensor]]) -> dict[str, Tensor]:
    filled = [part for part in parts if part]
    if len(filled) == 1:
        return filled[0]
    return {
        name: torch.cat([part[name] for part in filled]) for name in (filled[0] if filled else ())
    }


def _finite_rows(tensors: Iterable[Tensor]) -> NDArray[np.bool_]:
    sums = [rows.detach().unsqueeze(-1).flatten(1).sum(dim=1).isfinite() for rows in tensors]
    return torch.stack([finite.cpu() for finite in sums]).all(dim=0).numpy()
