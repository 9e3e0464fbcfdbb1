"""The ROC curve of a membership test, from each member's rank among the non-members."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..results import TestFigures

_NORMAL_QUANTILE = 1.645  # one-sided, 95%


@dataclass(frozen=True)
class Ranks:
    """Scores of different updates are not comparable, but these ranks are, and can be pooled."""

    above: Tensor
    """For each member, the share of the non-members that score higher."""
    tied: Tensor
    non_members: float
    """How many equally weighted non-members would be as precise."""

    @classmethod
    def of(cls, members: Tensor, non_members: Tensor, weights: Tensor) -> "Ranks":
        weights = weights.double() / weights.sum()
        ordered, order = non_members.nan_to_num().sort()
        below = torch.cat([weights.new_zeros(1), weights[order].cumsum(dim=0)])
        under, up_to = (
            below[torch.searchsorted(ordered, members.nan_to_num(), right=right)]
            for right in (False, True)
        )
        return cls(below[-1] - up_to, up_to - under, 1 / weights.square().sum().item())

    @classmethod
    def pooled(cls, several: list["Ranks"]) -> "Ranks":
        above, tied = torch.cat([r.above for r in several]), torch.cat([r.tied for r in several])
        return cls(above, tied, min(ranks.non_members for ranks in several))

    @property
    def auc(self) -> float:
        return 1 - (self.above + self.tied / 2).mean().item()

    @property
    def chance_auc(self) -> float:
        """What a test that knows nothing exceeds one time in twenty, by the Mann-Whitney law."""
        n, m = len(self.above), self.non_members
        return min(1.0, 0.5 + _NORMAL_QUANTILE * math.sqrt((n + m + 1) / (12 * n * m)))

    @property
    def false_alarms(self) -> Tensor:
        """For each member, the false-positive rate of the strictest threshold that finds it."""
        return (self.above + self.tied).clamp(max=1)

    def true_positive_rate(self, false_positive_rate: float) -> float:
        return (self.false_alarms <= false_positive_rate + 1e-12).double().mean().item()

    def curve(self) -> dict[str, list[float]]:
        """The corners of the curve, from (0, 0) to (1, 1)."""
        rates, counts = self.false_alarms.unique(return_counts=True)
        found = counts.cumsum(dim=0) / len(self.above)
        return {"fpr": [0.0, *rates.tolist(), 1.0], "tpr": [0.0, *found.tolist(), 1.0]}

    def figures(self) -> TestFigures:
        return {
            "auc": self.auc,
            "tpr_at_1_percent": self.true_positive_rate(0.01),
            "chance_auc": self.chance_auc,
            "members": len(self.above),
            "non_members": round(self.non_members),
        }
