"""Finding out what a module's outputs mean, by asking the user's loss which ones it rewards.

Outputs may be logits, probabilities, distances or features. A metric that guessed would be wrong
in silence, so one is reported only where the loss bears it out.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedsim.data.spec import DataSpec
from fedsim.models.fit import with_tensors
from fedsim.tasks import (
    Argmax,
    Classification,
    Decision,
    Loss,
    Regression,
    Threshold,
    output_tensors,
)

logger = logging.getLogger(__name__)

_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Select", "Reshape", "Clone", "Alias", "Clamp")


def with_accuracy(
    task: Classification, outputs: Any, labels: Tensor, classes: int
) -> Classification:
    for place, probe in _probes(task.user_loss, outputs, len(labels)):
        columns = probe.scores.shape[1:].numel()
        if classes == 2 and columns == 1:
            decision = probe.threshold(torch.zeros_like(labels), torch.ones_like(labels))
        else:
            tried = {label: torch.full_like(labels, label) for label in (1, classes - 1)}
            decision = probe.argmax(tried) if columns >= classes - 1 else None
        if decision is not None:
            return replace(task, output=place, decision=decision)
    logger.warning("No accuracy is reported: model.loss does not take the outputs as class scores.")
    return replace(task, decision=None)


def as_labels(task: Regression, outputs: Any, targets: Tensor) -> Regression | None:
    """For targets of 0 and 1: the task that scores them as labels, unless they are just numbers."""
    for place, probe in _probes(task.user_loss, outputs, len(targets)):
        if probe.scores.numel() != targets.numel():
            continue
        if probe.is_distance(targets) and not probe.is_sigmoid:
            return None
        rows = torch.eye(targets.shape[1]).to(targets)
        one_hot = {label: rows[label].expand_as(targets) for label in (0, len(rows) - 1)}
        decision = probe.threshold(torch.zeros_like(targets), torch.ones_like(targets))
        decision = decision or (probe.argmax(one_hot) if len(rows) > 1 else None)
        if decision is not None:
            are_probabilities = decision == Threshold(0.5)
            return Regression(
                task.user_loss, place, predicts_targets=are_probabilities, decision=decision
            )
    return None


def with_rmse(task: Regression, outputs: Any, targets: Tensor, spec: DataSpec) -> Regression:
    probes = _probes(task.user_loss, outputs, len(targets))
    fitting = [(place, p) for place, p in probes if p.scores.numel() == targets.numel()]
    for place, probe in fitting:
        if probe.is_least_at(targets):
            return replace(task, output=place)
    if fitting:
        scaled = " The targets that it gets are standardised, unless data.standardize = false."
        logger.warning(
            "No RMSE is reported: model.loss is not least where the outputs equal the targets.%s",
            scaled * (spec.target_scaling.std != (1.0,)),
        )
    return replace(task, predicts_targets=False)


@dataclass(frozen=True)
class _Probe:
    """The loss as a function of one of the output tensors."""

    loss: Loss
    outputs: Any
    scores: Tensor

    @property
    def is_sigmoid(self) -> bool:
        node = self.scores.grad_fn
        while node is not None and node.name().startswith(_RESHAPING):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Sigmoid")

    def argmax(self, targets: dict[int, Tensor]) -> Decision | None:
        """From equal scores, the loss of each label must pull on one column more than on others."""
        if self.scores.dim() != 2 or (columns := self.scores.shape[1]) < 2:
            return None
        slopes = {label: self._slopes(1 / columns, own) for label, own in targets.items()}
        for decision in (Argmax(), Argmax(first_label=1), Argmax(sign=-1)):
            pulls = [
                (-decision.sign * s, label - decision.first_label) for label, s in slopes.items()
            ]
            if all(0 <= k < columns and (pull < pull[k]).sum() == columns - 1 for pull, k in pulls):
                return decision
        return None

    def threshold(self, zeros: Tensor, ones: Tensor) -> Decision | None:
        """A higher score must favour the label 1. If one below 0 can favour 0, it is a logit."""
        low, high = ([self._value(level, own) for own in (zeros, ones)] for level in (0.25, 0.75))
        if not (_is_less(low[0], high[0]) and _is_less(high[1], low[1])):
            return None
        is_logit = _is_less(self._value(-0.5, zeros), self._value(0, zeros))
        is_logit = is_logit and math.isfinite(self._value(-0.5, ones)) and not self.is_sigmoid
        return Threshold(0 if is_logit else 0.5)

    def is_distance(self, like: Tensor) -> bool:
        """Whether it takes any real numbers as targets, and rewards outputs that equal them."""
        below, exact, above = (self._value(level, 0 * like + 2.5) for level in (1.5, 2.5, 3.5))
        return _is_less(exact, below) and _is_less(exact, above)

    def is_least_at(self, targets: Tensor) -> bool:
        """Whether no outputs far from the targets do better, which leaves room for a penalty."""
        scores = targets.reshape(self.scores.shape)
        spread = 0.5 * float(targets.std(correction=0) or 1)
        exact = self._value(scores, targets)
        others = (scores - spread, scores + spread, 2 * scores)
        return math.isfinite(exact) and not any(
            _is_less(self._value(other, targets), exact) for other in others
        )

    def _value(self, scores: float | Tensor, targets: Tensor) -> float:
        loss = self._loss(torch.zeros_like(self.scores).detach() + scores, targets)
        return math.nan if loss is None else float(loss.detach())

    def _slopes(self, level: float, targets: Tensor) -> Tensor:
        leaf = torch.full_like(self.scores, level).requires_grad_()
        loss = self._loss(leaf.clone(), targets)
        if loss is None or not loss.requires_grad:
            return leaf.new_zeros(leaf.shape[1])
        return torch.autograd.grad(loss, leaf, materialize_grads=True)[0].sum(dim=0)

    def _loss(self, scores: Tensor, targets: Tensor) -> Tensor | None:
        def replaced(value: Tensor) -> Tensor:
            return scores if value is self.scores else value.detach().clone()

        try:
            return self.loss(with_tensors(self.outputs, replaced), targets.clone())
        except Exception:  # such values are outside the loss's domain
            return None


def _probes(loss: Loss | None, outputs: Any, samples: int) -> list[tuple[int, _Probe]]:
    assert loss is not None
    return [
        (place, _Probe(loss, outputs, tensor))
        for place, tensor in enumerate(output_tensors(outputs))
        if tensor.shape[:1] == (samples,) and tensor.is_floating_point()
    ]


def _is_less(one: float, other: float) -> bool:
    """By more than rounding."""
    return one < other - 1e-5 * abs(other)
