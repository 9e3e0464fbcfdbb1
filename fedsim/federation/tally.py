"""Adding up a node's updates chunk by chunk, so that memory follows the chunk."""

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.federation.messages import OWN_BUFFERS, Report
from fedsim.federation.strategy import Update
from fedsim.randomness import Integers
from fedsim.training.layout import Buffers


class _WeightedMean:
    """Sums a chunk in at least float32, and the chunks in float64."""

    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self._weight = 0
        self._dtype = torch.float32

    def add(self, rows: Tensor, weights: Integers) -> None:
        self._dtype = torch.promote_types(rows.dtype, torch.float32)
        factors = torch.from_numpy(weights).to(rows.device, self._dtype)
        self._total = torch.tensordot(factors, rows.to(self._dtype), dims=1).double() + self._total
        self._weight += int(weights.sum())

    def result(self) -> Tensor:
        return torch.as_tensor(self._total / max(self._weight, 1), dtype=self._dtype)


class Tally:
    def __init__(self, sent: Buffers, keep_singles: bool) -> None:
        self.attachments: dict[str, Tensor] = {}
        self._sent = sent
        self._keep_singles = keep_singles
        self._clients = [np.empty(0, np.int64)]
        self._sizes = [np.empty(0, np.int64)]
        self._accepted = [np.empty(0, np.bool_)]
        self._logs: dict[str, list[Tensor]] = defaultdict(list)
        self._singles: dict[str, list[Tensor]] = defaultdict(list)
        self._means: dict[str, _WeightedMean] = defaultdict(_WeightedMean)
        self._float_changes = _WeightedMean()
        self._integers: list[Tensor] = []

    def add(
        self, clients: Integers, sizes: Integers, update: Update, buffers: Buffers
    ) -> slice | Integers:
        """Count a chunk's updates, and return which rows were finite and so accepted."""
        for part, tensors in vars(update).items():
            for name, rows in tensors.items():
                if not isinstance(rows, Tensor) or rows.shape[:1] != (len(clients),):
                    raise ValueError(
                        f"Update.{part}['{name}'] must be a tensor with a row a client"
                    )
        floats, sent = buffers.floats.to(self._sent.floats), self._sent.floats
        # An unchanged buffer may hold infinities, as an attention mask does.
        changes = torch.where(floats == sent, 0, floats - sent)
        sent_by_strategy = (rows for name, rows in update.send.items() if name != OWN_BUFFERS)
        accepted = _finite_rows([changes, *sent_by_strategy, *update.keep.values()])
        self._clients.append(clients)
        self._sizes.append(sizes)
        self._accepted.append(accepted)
        for name, values in update.log.items():
            self._logs[name].append(values.detach().reshape(len(clients)).to("cpu", torch.float64))
        good = slice(None) if accepted.all() else np.flatnonzero(accepted)
        if accepted.any():
            for name, rows in update.send.items():
                self._means[name].add(rows[good], sizes[good])
                if self._keep_singles:
                    self._singles[name].append(rows[good].cpu())
            self._float_changes.add(changes[good], sizes[good])
            self._integers.append(buffers.integers[good].amax(dim=0).cpu())
        return good

    def report(self) -> Report:
        integers = torch.stack(self._integers or [self._sent.integers]).amax(dim=0)
        return Report(
            clients=np.concatenate(self._clients),
            sizes=np.concatenate(self._sizes),
            accepted=np.concatenate(self._accepted),
            logs={name: torch.cat(parts) for name, parts in self._logs.items()},
            means={name: mean.result() for name, mean in self._means.items()},
            singles={name: torch.cat(parts) for name, parts in self._singles.items()},
            buffers=Buffers(self._float_changes.result(), integers),
            attachments=self.attachments,
        )


def _finite_rows(tensors: Iterable[Tensor]) -> NDArray[np.bool_]:
    # A sum is finite only if every term is, and takes one pass with no temporary.
    sums = [rows.detach().unsqueeze(-1).flatten(1).sum(dim=1).isfinite() for rows in tensors]
    return torch.stack([finite.cpu() for finite in sums]).all(dim=0).numpy()
