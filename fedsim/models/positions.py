"""Finding how a module's scores line up with a target for each token or pixel."""

import logging
from contextlib import suppress
from dataclasses import replace
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.data.samples import IGNORE_INDEX, Collated
from fedsim.data.spec import DataSpec
from fedsim.models import compatibility
from fedsim.models.predictions import AGREEMENT, NO_ACCURACY, probes
from fedsim.training.calling import Call
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.tasks import Argmax, output_tensors

logger = logging.getLogger(__name__)


def copies(batch: Collated, ahead: int = 0) -> bool:
    """Whether the targets are an input's own tokens, so many places ahead."""
    *inputs, targets = batch.leaves()
    if targets.dim() != 2 or targets.is_floating_point():
        return False
    kept = targets[:, : targets.shape[1] - ahead]
    return len(kept[kept != IGNORE_INDEX].unique()) > 1 and any(
        own.shape == targets.shape and ((own[:, ahead:] == kept) | (kept == IGNORE_INDEX)).all()
        for own in inputs
    )


def fitted(
    task: PositionClassification, module: nn.Module, outputs: Any, batch: Collated, spec: DataSpec
) -> PositionClassification:
    targets = batch.targets
    if task.user_loss is None and not task.call.returns_loss:
        task = replace(task, class_axis=_only_axis(task, module, outputs, batch, spec))
        if copies(batch):
            logger.warning(
                "The targets are the inputs themselves, and are scored as they are. For a language "
                "model, shift them by one place."
            )
        return replace(task, is_language_model=copies(batch, ahead=1))
    if task.user_loss is not None:
        compatibility.require_fitting_loss(task.user_loss, outputs, targets, spec)
    readings = [
        replace(task, output=place, class_axis=axis, predicts_next=shifts)
        for place, scores in enumerate(output_tensors(outputs))
        for axis, shifts in product(_class_axes(scores, targets), (False, True))
        if targets.dim() == 2 or not shifts
    ]
    for reading in readings:
        if _is_cross_entropy(reading, outputs, targets):
            is_language_model = spec.next_token or reading.predicts_next or copies(batch, ahead=1)
            return replace(reading, is_language_model=is_language_model)
    if task.user_loss is not None:
        for reading in readings:
            if _rewards_the_labels(reading, outputs, targets, len(spec.classes)):
                return reading
        for probe in probes(task, outputs, len(targets)) if len(spec.classes) == 2 else []:
            fits = probe.scores.numel() == targets.numel()
            if fits and (meaning := probe.threshold(torch.randint_like(targets, 2))):
                return replace(task, output=probe.place, class_axis=None, decision=meaning.decision)
    logger.warning(NO_ACCURACY)
    return replace(task, decision=None, class_axis=None)


def require_padding_ignored(task: PositionRegression, outputs: Any, targets: Tensor) -> None:
    padded = targets.clone()
    padded.view(-1)[-1] = task.ignore_index
    for probe in probes(task, outputs, len(targets)):
        if probe.scores.numel() == targets.numel() and probe.gradients(1, padded).flatten()[-1]:
            raise InputError(
                f"model.loss: targets of different lengths are padded with {task.ignore_index}, "
                "and the loss takes that for a number. Leave those positions out in it, or leave "
                "model.loss out."
            )


def _class_axes(scores: Tensor, targets: Tensor) -> list[int]:
    """Those without which the scores have the targets' shape, but for axes of one."""

    def sizes(shape: list[int]) -> list[int]:
        return [size for size in shape if size != 1]

    axes = [1, -1][: max(0, scores.dim() - 1)]
    return [a for a in axes if sizes([*scores.movedim(a, 0).shape[1:]]) == sizes([*targets.shape])]


def _only_axis(
    task: PositionClassification, module: nn.Module, outputs: Any, batch: Collated, spec: DataSpec
) -> int:
    tensors, targets, classes = output_tensors(outputs), batch.targets, len(spec.classes)
    found = _class_axes(tensors[0], targets) if tensors else []
    axes = [axis for axis in found if tensors[0].shape[axis] >= classes]
    if len(axes) == 2:
        axes = _axes_that_keep_their_size(task.call, module, tensors[0], batch)
    if len(axes) == 1:
        return axes[0]
    if axes:
        raise InputError(
            f"model.name: the module returns {list(tensors[0].shape)}, of which the second or the "
            "last axis could hold the classes. Set model.loss to a function that knows which."
        )
    shape = list(targets.shape)
    raise InputError(
        f"model.name: for targets of shape {shape} in {classes:,} classes, the module returns "
        f"{list(tensors[0].shape) if tensors else type(outputs).__name__}. It needs "
        f"{[shape[0], classes, *shape[1:]]} or {[*shape, classes]}. Change its last layer; or set "
        'model.loss, data.ignore_index or data.task = "regression".'
    )


@torch.no_grad()
def _axes_that_keep_their_size(
    call: Call, module: nn.Module, scores: Tensor, batch: Collated
) -> list[int]:
    """With as many classes as positions, an input that is one position shorter tells them apart."""
    length = scores.shape[1]
    for axis in (-1, 1):

        def shortened(values: Tensor, axis: int = axis) -> Tensor:
            is_along = values.dim() > 1 and values.shape[axis] == length
            return values.narrow(axis, 0, length - 1).clone() if is_along else values.clone()

        with suppress(Exception):
            shape = output_tensors(call(module, *batch.map(shortened)))[0].shape
            if (shape[1] == length) != (shape[-1] == length):
                return [1 if shape[1] == length else -1]
    return [1, -1]


@torch.no_grad()
def _is_cross_entropy(reading: PositionClassification, outputs: Any, targets: Tensor) -> bool:
    with suppress(RuntimeError):  # a label may be beyond the scores
        ours = reading.losses(*reading.scored_pairs(outputs, targets)).mean()
        return bool(torch.isclose(ours, reading.batch_loss(outputs, targets.clone()), 1e-5).all())
    return False


def _rewards_the_labels(
    reading: PositionClassification, outputs: Any, targets: Tensor, classes: int
) -> bool:
    """From nearly equal scores, the loss must pull hardest on each position's label."""
    assert reading.class_axis is not None
    probe = next(
        (p for p in probes(reading, outputs, len(targets)) if p.place == reading.output), None
    )
    if probe is None or (columns := probe.scores.shape[reading.class_axis]) < max(2, classes):
        return False
    labels = torch.randint_like(targets, classes or columns)
    slopes, wanted = replace(reading, output=0).scored_pairs(
        probe.gradients(1 / columns, labels), labels
    )
    counts = slopes.any(dim=1)
    hits = Argmax().hits(-slopes[counts], wanted[counts])
    return len(wanted[counts].unique()) > 1 and bool(hits >= AGREEMENT * counts.sum())
