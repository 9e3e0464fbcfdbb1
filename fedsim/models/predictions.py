"""Inferring what a module's outputs mean, by probing the user's loss.

Outputs may be logits, probabilities, distances or features. A metric that guessed would be wrong
in silence, so one is reported only where the loss confirms it.
"""

import logging
import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedsim.data.spec import DataSpec
from fedsim.models.compatibility import with_tensors
from fedsim.training.tasks import (
    Argmax,
    Classification,
    Decision,
    Loss,
    Regression,
    Task,
    Threshold,
    output_tensors,
)

logger = logging.getLogger(__name__)

_RESHAPING = ("View", "Squeeze", "Unsqueeze", "Select", "Reshape", "Clone", "Alias", "Clamp")
_TRIALS = 4
# The share of rows that must confirm an interpretation. Normalised scores blur a few.
AGREEMENT = 0.75
NO_ACCURACY = "No accuracy is reported: the loss does not take the outputs as class scores."


def with_accuracy(
    task: Classification, outputs: Any, labels: Tensor, classes: int
) -> Classification:
    found = {}
    for probe in probes(task, outputs, len(labels)):
        columns = probe.scores.shape[1:].numel()
        if classes == 2 and columns == 1:
            found[probe] = probe.threshold(_mixed_labels(len(labels), 0, 2)[0])
        elif columns >= classes - 1:
            for first in (1, 0):  # a loss that counts from 1 fails on the label 0
                batches = _mixed_labels(len(labels), first, classes)
                found[probe] = probe.argmax(batches, batches) or found.get(probe)
    meanings = {probe: meaning for probe, meaning in found.items() if meaning is not None}
    exact = {p: r for p, r in meanings.items() if p.scores.shape[1:].numel() == classes}
    if best := _strongest(exact or meanings):
        return replace(task, output=best.place, decision=meanings[best].decision)
    logger.warning(NO_ACCURACY)
    return replace(task, decision=None)


def as_labels(task: Regression, outputs: Any, targets: Tensor) -> Regression | None:
    """For targets of 0 and 1: the task that scores them as labels, unless they are just numbers."""
    samples, columns = targets.shape
    labels = _mixed_labels(samples, 0, max(columns, 2))
    one_hot = [torch.eye(max(columns, 2)).to(targets)[batch, :columns] for batch in labels]
    meanings = {}
    for probe in probes(task, outputs, samples):
        if probe.scores.numel() != targets.numel():
            continue
        if probe.is_distance(targets) and not probe.is_sigmoid:
            return None
        is_softmax = columns > 1 and probe.ignores_shifts(one_hot[0])
        meaning = None if is_softmax else probe.threshold(one_hot[0])
        if meaning := meaning or probe.argmax(labels, one_hot):
            meanings[probe] = meaning
    if (best := _strongest(meanings)) is None:
        return None
    decision = meanings[best].decision
    are_probabilities = decision == Threshold(0.5)
    task = replace(task, target_scale=(1.0,), predicts_targets=are_probabilities)
    return replace(task, output=best.place, decision=decision)


@torch.no_grad()
def under_its_own_loss(task: Task, outputs: Any, targets: Tensor, spec: DataSpec) -> Task:
    """For a module that returns its loss. Only `logits` say what they are."""
    scores = (
        outputs.get("logits") if isinstance(outputs, dict) else getattr(outputs, "logits", None)
    )
    if isinstance(task, Regression):
        fits = isinstance(scores, Tensor) and scores.numel() == targets.numel()
        error = task.losses(*task.scored_pairs(outputs, targets)).mean() if fits else math.nan
        is_squared_error = math.isclose(error, task.batch_loss(outputs, targets), rel_tol=1e-5)
        return replace(task, predicts_targets=is_squared_error)
    assert isinstance(task, Classification)
    if isinstance(scores, Tensor) and scores.shape == (len(targets), len(spec.classes)):
        return task
    logger.warning(NO_ACCURACY)
    return replace(task, decision=None)


def with_rmse(task: Regression, outputs: Any, targets: Tensor, spec: DataSpec) -> Regression:
    found = probes(task, outputs, len(targets))
    fitting = {p: p.prediction(targets) for p in found if p.scores.numel() == targets.numel()}
    if best := _strongest({probe: meaning for probe, meaning in fitting.items() if meaning}):
        return replace(task, output=best.place)
    if fitting:
        scaled = " The targets that it gets are standardised, unless data.standardize = false."
        logger.warning(
            "No RMSE is reported: model.loss is not least where the outputs equal the targets.%s",
            scaled * (spec.target_scaling.std != (1.0,)),
        )
    return replace(task, predicts_targets=False)


class _Interpretation(NamedTuple):
    decision: Decision | None
    strength: float
    """How strongly the loss depends on this output, compared with the module's others."""


@dataclass(frozen=True, eq=False)
class _Probe:
    """The loss as a function of the tensor at one place among the outputs."""

    loss: Loss
    outputs: Any
    place: int
    scores: Tensor

    @property
    def is_sigmoid(self) -> bool:
        node = self.scores.grad_fn
        while node is not None and node.name().startswith(_RESHAPING):
            node = node.next_functions[0][0]
        return node is not None and node.name().startswith("Sigmoid")

    def argmax(self, labels: list[Tensor], targets: list[Tensor]) -> _Interpretation | None:
        """From nearly equal scores, a sample's loss must pull hardest on its label's column."""
        if self.scores.dim() != 2 or (columns := self.scores.shape[1]) < 2:
            return None
        slopes = torch.cat([self.gradients(1 / columns, batch) for batch in targets])
        counts = slopes.any(dim=1)  # an ignored label has none
        slopes, wanted = slopes[counts], torch.cat(labels)[counts]
        if len(wanted.unique()) < 2 or (columns == 2 and not _treats_alike(slopes)):
            return None
        for decision in (Argmax(), Argmax(first_label=1), Argmax(sign=-1)):
            if decision.hits(-slopes, wanted) >= AGREEMENT * len(wanted):
                return _Interpretation(decision, float(slopes.abs().sum()))
        return None

    def threshold(self, targets: Tensor) -> _Interpretation | None:
        """A higher score must favour the label 1. If one below 0 still moves, it is a logit."""
        slopes, below = (self.gradients(level, targets).flatten() for level in (0.5, -0.5))
        signs = 1 - 2 * targets.flatten().to(slopes)
        if not (slopes > 0).any() or not (slopes < 0).any() or (slopes * signs < 0).any():
            return None
        is_logit = bool((below[signs > 0] > 0).any()) and not self.is_sigmoid
        return _Interpretation(Threshold(0 if is_logit else 0.5), float(slopes.abs().sum()))

    def prediction(self, targets: Tensor) -> _Interpretation | None:
        """No outputs far from the targets may do better, which leaves room for a penalty."""
        spread = 0.5 * float(targets.std(correction=0) or 1)
        scores = targets.reshape(self.scores.shape) + 1e-3 * spread  # a rate cannot be 0
        others = (scores - spread, scores + spread, 2 * scores, scores.roll(1, 0))
        exact, *values = (self._value(own, targets) for own in (scores, *others))
        is_least = not any(_is_less(value, exact) for value in values)
        if not (is_least and any(_is_less(exact, value) for value in values)):
            return None
        return _Interpretation(
            None, min((v - exact for v in values[:2] if math.isfinite(v)), default=0)
        )

    def is_distance(self, like: Tensor) -> bool:
        """Whether it takes any real numbers as targets, and rewards outputs that equal them."""
        below, exact, above = (self._value(level, 0 * like + 2.5) for level in (1.5, 2.5, 3.5))
        return _is_less(exact, below) and _is_less(exact, above)

    def ignores_shifts(self, targets: Tensor) -> bool:
        return math.isclose(self._value(0.3, targets), self._value(0.55, targets), rel_tol=1e-5)

    def _value(self, scores: float | Tensor, targets: Tensor) -> float:
        loss = self._loss(torch.zeros_like(self.scores).detach() + scores, targets)
        return math.nan if loss is None else float(loss.detach())

    def gradients(self, level: float, targets: Tensor) -> Tensor:
        """The gradient near this level; zero where the loss has no value."""
        leaf = (level * (1 + 0.01 * torch.randn_like(self.scores))).requires_grad_()
        loss = self._loss(leaf.clone(), targets)
        if loss is None or not loss.requires_grad or not loss.isfinite():
            return torch.zeros_like(leaf)
        return torch.autograd.grad(loss, leaf, materialize_grads=True)[0].nan_to_num()

    def _loss(self, scores: Tensor, targets: Tensor) -> Tensor | None:
        def replaced(value: Tensor) -> Tensor:
            return scores if value is self.scores else value.detach().clone()

        try:
            return self.loss(with_tensors(self.outputs, replaced), targets.clone())
        except Exception:  # such values are outside the loss's domain
            return None


def probes(task: Task, outputs: Any, samples: int) -> list[_Probe]:
    loss = task.given_loss
    assert loss is not None
    return [
        _Probe(loss, outputs, place, tensor)
        for place, tensor in enumerate(output_tensors(outputs))
        if tensor.shape[:1] == (samples,) and tensor.is_floating_point()
    ]


def _strongest(meanings: dict[_Probe, _Interpretation]) -> _Probe | None:
    # Strengths are rounded, so that the first wins among equals.
    best = max(meanings, key=lambda probe: float(f"{meanings[probe].strength:.1e}"), default=None)
    if best is not None and len(meanings) > 1:
        logger.warning(
            "Several of the module's outputs could be scored. The metrics are of the one at place "
            "%d, counted from 0, on which model.loss weighs most.",
            best.place,
        )
    return best


def _mixed_labels(samples: int, first: int, classes: int) -> list[Tensor]:
    """Batches in which the labels from `first` on take turns, or a spread of them if many."""
    turns = torch.arange(_TRIALS * samples)
    stride = max(1, (classes - first) // len(turns))
    return list((first + stride * turns % (classes - first)).split(samples))


def _treats_alike(slopes: Tensor) -> bool:
    """Two scores are pulled in one proportion, whichever is the label's. Two features are not."""
    shares = slopes.amin(dim=1) / slopes.abs().sum(dim=1)
    return float(shares.max() - shares.min()) < 0.05


def _is_less(one: float, other: float) -> bool:
    """Whether `one` is less than `other` by more than rounding."""
    return one < other - 1e-5 * abs(other)
