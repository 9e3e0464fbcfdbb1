"""Tasks with a target for each token or pixel, of which some may be ignored."""

import math
from abc import abstractmethod
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fedsim.data.samples import IGNORE_INDEX
from fedsim.training.tasks import Classification, Regression, Task

_LARGEST_EXPONENT = 700


@dataclass(frozen=True, kw_only=True)
class PositionTask(Task):
    """The loss and the metrics are means over the scored positions, not over the samples."""

    ignore_index: int = IGNORE_INDEX
    keeps_shapes: bool = False
    """Whether the loss masks the other positions, as a captured graph must, or leaves them out."""

    @property
    def per_example(self) -> bool:
        return False

    def scored(self, targets: Tensor) -> int:
        return int((self._predicted(targets) != self.ignore_index).sum())

    def scores_each(self, targets: Tensor) -> bool:
        """Whether every sample has a scored position."""
        return bool((self._predicted(targets) != self.ignore_index).flatten(1).any(dim=1).all())

    def scored_pairs(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor]:
        scores, targets, is_scored = self._by_position(outputs, targets)
        return scores[is_scored], targets[is_scored]

    def mean_loss(self, outputs: Any, targets: Tensor, shares: Tensor | None) -> Tensor:
        if not self.keeps_shapes:
            return super().mean_loss(outputs, targets, shares)
        scores, targets, is_scored = self._by_position(outputs, targets)
        scores, targets = (values.flatten(0, is_scored.dim() - 1) for values in (scores, targets))
        is_scored = is_scored.flatten()
        known = targets.where(is_scored.view(-1, *[1] * (targets.dim() - 1)), 0)
        return self.losses(scores, known).where(is_scored, 0).sum() / is_scored.sum()

    def _predicted(self, targets: Tensor) -> Tensor:
        return targets

    @abstractmethod
    def _by_position(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Scores, targets and whether they are scored, with the same leading axes."""


@dataclass(frozen=True, kw_only=True)
class PositionClassification(PositionTask, Classification):
    class_axis: int | None = 1
    """That of the scores: 1 as in PyTorch's losses, -1 as in language models, or none at all."""
    is_language_model: bool = False
    predicts_next: bool = False
    """Whether the scores at a position are for the target at the next."""

    def _by_position(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores, targets, axis = self.scores(outputs), self._predicted(targets), self.class_axis
        scores = scores[..., None] if axis is None else scores.movedim(axis, -1)
        scores = scores[:, :-1] if self.predicts_next else scores
        targets = targets.reshape(scores.shape[:-1])  # a mask may come with an axis of channels
        return scores, targets, targets != self.ignore_index

    def finish(self, means: dict[str, float]) -> dict[str, float]:
        if not self.is_language_model:
            return means
        return means | {"perplexity": math.exp(min(means["loss"], _LARGEST_EXPONENT))}

    def _predicted(self, targets: Tensor) -> Tensor:
        return targets[:, 1:] if self.predicts_next else targets


@dataclass(frozen=True, kw_only=True)
class PositionRegression(PositionTask, Regression):
    """For targets of different lengths, which are padded with `ignore_index`."""

    def _by_position(self, outputs: Any, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        scores = self.scores(outputs).reshape(targets.shape)
        return scores[..., None], targets[..., None], targets != self.ignore_index
