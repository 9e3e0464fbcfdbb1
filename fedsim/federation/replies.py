"""What the cohort sent, as a strategy sees it on the server."""

from functools import reduce

import numpy as np
import torch
from torch import Tensor

from fedsim.federation.messages import Report


class Replies:
    """A round's accepted updates. Names are those of `Update.send`."""

    def __init__(self, reports: list[Report], total_samples: int) -> None:
        self._reports = [report for report in reports if report.accepted.any()]
        self._total_samples = total_samples
        clients = np.concatenate([[], *(r.clients[r.accepted] for r in self._reports)])
        sizes = np.concatenate([[], *(r.sizes[r.accepted] for r in self._reports)])
        self._order = np.argsort(clients)
        self.clients = torch.from_numpy(clients[self._order]).long()
        """The clients whose updates were accepted, ascending."""
        self.sizes = torch.from_numpy(sizes[self._order]).long()
        """Their numbers of samples."""
        ages = [
            np.zeros_like(r.sizes) if r.staleness is None else r.staleness for r in self._reports
        ]
        staleness = np.concatenate(
            [[], *(a[r.accepted] for a, r in zip(ages, self._reports, strict=True))]
        )
        self.staleness = torch.from_numpy(staleness[self._order]).long()
        """How often the server has updated its model since each downloaded it; as a rule 0."""
        self._weight = int(sizes.sum())

    def __len__(self) -> int:
        return len(self._order)

    def __contains__(self, name: str) -> bool:
        return name in self._reports[0].means or name in self._reports[0].singles

    def mean(self, name: str) -> Tensor:
        """The mean over these clients, weighted by their samples, in float64."""
        return self._weighted(name, self._weight)

    def sum(self, name: str) -> Tensor:
        """The sum over these clients, each times its share of *all* samples, in float64."""
        return self._weighted(name, self._total_samples)

    def each(self, name: str) -> Tensor:
        """A row for each of `clients`, in the model's precision. Needs `single_updates`."""
        if not self._reports or (name in self and name not in self._reports[0].singles):
            raise LookupError("Replies.each needs `single_updates = True` on the strategy's class")
        rows = torch.cat([report.singles[name] for report in self._reports])
        return rows if (np.diff(self._order) > 0).all() else rows[self._order]

    def _weighted(self, name: str, total: int) -> Tensor:
        parts = (_weighted_sum(report, name, total) for report in self._reports)
        return reduce(Tensor.add_, parts)


def _weighted_sum(report: Report, name: str, total: int) -> Tensor:
    if name in report.means:
        mean = report.means[name].to(torch.float64, copy=True)
        return mean if report.weight == total else mean.mul_(report.weight / total)
    if name not in report.singles:
        raise KeyError(f"train sent no '{name}', only {sorted({*report.means, *report.singles})}")
    shares = torch.from_numpy(report.sizes[report.accepted] / total)
    return torch.einsum("i,i...", shares, report.singles[name].double())
