"""Tasks with a target for each token or pixel, of which some may be ignored."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedsim.data.samples import IGNORE_INDEX
from fedsim.training.tasks import Classification, Regression

_LARGEST_EXPONENT = 700


@dataclass(frozen=True, kw_only=True)
class PositionClassification(Classification):
    """The loss and the metrics are means over the scored positions, not over the samples."""

    ignore_index: int = IGNORE_INDEX
    class_axis: int | None = 1
    """That of the scores: 1 as in PyTorch's losses, -1 as in language models, or none at all."""
    is_language_model: bool = False
    predicts_next: bool = False
    """Whether the scores at a position are for the target at the next."""

    @property
    def per_example(self) -> bool:
        return False

    def scored(self, targets: Tensor) -> int:
        return int((self._predicted(targets) != self.ignore_index).sum())

    def scored_pairs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores, targets, axis = self.scores(outputs), self._predicted(targets), self.class_axis
        scores = scores[..., None] if axis is None else scores.movedim(axis, -1)
        scores = scores[:, :-1] if self.predicts_next else scores
        targets = targets.reshape(scores.shape[:-1])  # a mask may come with an axis of channels
        is_scored = targets != self.ignore_index
        return scores[is_scored], targets[is_scored]

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        if not self.is_language_model:
            return means
        return means | {"perplexity": math.exp(min(means["loss"], _LARGEST_EXPONENT))}

    def _predicted(self, targets: Tensor) -> Tensor:
        return targets[:, 1:] if self.predicts_next else targets


@dataclass(frozen=True, kw_only=True)
class PositionRegression(Regression):
    """For targets of different lengths, which are padded with `ignore_index`."""

    ignore_index: int = IGNORE_INDEX

    @property
    def per_example(self) -> bool:
        return False

    def scored(self, targets: Tensor) -> int:
        return int((targets != self.ignore_index).sum())

    def scored_pairs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        is_scored = targets != self.ignore_index
        scores = self.scores(outputs).reshape(targets.shape)
        return scores[is_scored][:, None], targets[is_scored][:, None]
