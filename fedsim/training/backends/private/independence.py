"""Whether a model and its loss are the same when each sample is a batch of its own.

That is how DP-SGD runs them. State that passes from sample to sample would void its guarantee, and
anything else that a batch shares would silently train another model than the user wrote.
"""

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, global_generator_states, seeded
from fedsim.data.samples import Collated, SampleStore
from fedsim.training.backends.private.class_weights import kept_class_weights
from fedsim.training.comparison import failure
from fedsim.training.dropout import HashedDropout
from fedsim.training.model import Model
from fedsim.training.position_tasks import PositionClassification, PositionRegression
from fedsim.training.probing.traits import batch_statistics_layers, perturbed
from fedsim.training.tasks import Classification, output_tensors

_ROUNDING = 1e-3  # as a share of a result's norm; a model in float64 may use float32 inside


def require_independent_samples(model: Model, examples: SampleStore) -> None:
    if fault := _shared_state(model) or _shared_batch(model, examples):
        raise InputError(f'privacy.unit: "sample" must treat each sample alone, and {fault}.')


def _shared_state(model: Model) -> str | None:
    traits = model.traits
    model.set_mode(True, 0)
    if layers := batch_statistics_layers(model.module):
        return (
            f"the layer '{next(iter(layers))}' normalises by its batch's statistics. Replace "
            "BatchNorm with GroupNorm or LayerNorm, or put it in evaluation mode"
        )
    if kept := [*traits.changed_tensors, *traits.hidden_state]:
        return (
            f"the model carries '{kept[0]}' from one batch to the next. Make that a constant, or "
            "put its layer in evaluation mode"
        )
    return None


def _shared_batch(model: Model, examples: SampleStore) -> str | None:
    # The trait also holds of every model that its own, stricter probe cannot cut in two.
    may_mix, has_own_loss = model.traits.mixes_examples, _has_own_loss(model)
    if not (may_mix or has_own_loss):
        return None
    probe, (parameters, buffers) = model.copy_to(model.device), model.read()
    with seeded(0, "probe"):
        probe.write(perturbed(parameters), buffers)
    if may_mix and _outputs_depend_on_others(probe, examples):
        return (
            "this model's output for one sample changes with the others in its batch. Remove what "
            "it computes along the batch's axis, such as a mean, or attention that lacks "
            "batch_first=True"
        )
    if has_own_loss and _loss_depends_on_others(probe, examples):
        return (
            "this loss is no mean of a term for each sample: it compares samples, or divides by "
            "something of the whole batch, such as its total weight. Compute a loss for each "
            "sample and return their mean. Class weights may also go to cross_entropy's `weight`"
        )
    return None


def _has_own_loss(model: Model) -> bool:
    return model.task.user_loss is not None or model.task.call.returns_loss


@torch.no_grad()
def _outputs_depend_on_others(probe: Model, examples: SampleStore) -> bool:
    """Exchange a batch's second half, in ways that leave the padding of the first as it is."""

    def outputs(batch: Collated) -> list[Tensor]:
        with seeded(0, "probe"), HashedDropout(None):
            return output_tensors(probe.task.call(probe.module, *batch.clone()))

    probe.set_mode(True, 0)
    rows, whole = np.arange(len(examples)), examples.whole()
    half = len(rows) // 2
    if _has_rows(whole):
        first, second = np.split(rows, [half])
        orders = [(rows, np.r_[first, first]), (np.r_[second, first], np.r_[second, second])]
        pairs = [[_rows_of(whole, order) for order in pair] for pair in orders]
    else:
        pairs = [[examples[np.r_[rows, extra]].whole() for extra in (0, half)]]
    return any(
        not _begin_alike(one, other, len(pair[0].targets))
        for pair in pairs
        for one, other in zip(*map(outputs, pair), strict=False)
    )


def _begin_alike(one: Tensor, other: Tensor, samples: int) -> bool:
    """Whether their first halves agree along an axis that may be that of the samples."""
    if one.numel() <= 1:
        return True  # a loss, or a term of one
    axes = [axis for axis, length in enumerate(one.shape) if length == samples]
    for axis in axes or range(one.dim()):
        half = min(one.shape[axis], other.shape[axis]) // 2
        if half and _agree(one.narrow(axis, 0, half), other.narrow(axis, 0, half)):
            return True
    return False


def _loss_depends_on_others(probe: Model, examples: SampleStore) -> bool:
    probe.set_mode(False, 0)  # without dropout
    whole = _with_several_classes(probe, examples.whole())
    # A loss may add a mean over tokens to one over samples, which agree only on equal lengths.
    batches = [whole, *_with_equal_lengths(probe, whole)]
    return all(_differs_from_its_samples(probe, batch, examples) for batch in batches)


def _differs_from_its_samples(probe: Model, whole: Collated, examples: SampleStore) -> bool:
    """Compare the gradient of a batch of these examples with the mean of their own."""
    rows = np.arange(len(examples))[:, None]
    if _has_rows(whole):
        singles = [_rows_of(whole, row) for row in rows]
    else:
        singles = [examples[row].whole() for row in rows]
        if _has_labels(probe, whole):
            labels = whole.targets.split(1)
            singles = [one._replace(targets=y) for one, y in zip(singles, labels, strict=True)]
    with seeded(0, "probe"):
        generators, together = global_generator_states(), _gradient(probe, whole)
        if together is None or generators != global_generator_states():
            return False  # there is nothing to compare with
    # A mean over tokens counts a sample by its length. DP-SGD counts each once, which is no fault.
    by_sample, by_target = torch.zeros_like(together), torch.zeros_like(together)
    samples = targets = 0
    for single in singles:
        if (gradient := _gradient(probe, single)) is not None:  # else it is ignored
            scored = probe.task.scored(single.targets)
            by_sample += gradient
            by_target += scored * gradient
            samples += 1
            targets += scored
    if probe.task.sums_loss:
        return not _agree(together, by_sample)
    means = by_sample / samples, by_sample / len(singles), by_target / targets
    return not any(_agree(together, mean) for mean in means)


def _has_labels(model: Model, batch: Collated) -> bool:
    task = model.task
    has_classes = isinstance(task, Classification) and not isinstance(task, PositionClassification)
    return has_classes and batch.targets.dim() == 1


def _with_several_classes(probe: Model, batch: Collated) -> Collated:
    """A few samples may all be of the common class, on which class weights would not show."""
    if not _has_labels(probe, batch) or len(batch.targets.unique()) > 1:
        return batch
    labels = batch.targets.clone()
    labels[0] = labels[0] - 1 if labels[0] else 1
    changed = batch._replace(targets=labels)
    return batch if failure(lambda: _gradient(probe, changed)) else changed


def _with_equal_lengths(probe: Model, batch: Collated) -> list[Collated]:
    """The batch with only as many scored positions in each sample as in the shortest, if any."""
    task = probe.task
    if not (isinstance(task, PositionClassification | PositionRegression) and _has_rows(batch)):
        return []
    counts = (batch.targets != task.ignore_index).flatten(1).cumsum(dim=1)
    is_extra = counts > counts[:, -1].min().clamp(min=2)  # the first may not be predicted
    targets = batch.targets.masked_fill(is_extra.view_as(batch.targets), task.ignore_index)
    return [batch._replace(targets=targets)] if is_extra.any() else []


def _gradient(probe: Model, batch: Collated) -> Tensor | None:
    """None if the loss is not finite, as that of a sample with only ignored targets."""
    weights = [probe.with_loss.tensor(name) for name in probe.layout.parameters.names]
    with torch.enable_grad(), kept_class_weights(probe):
        loss = probe.with_loss(*batch.clone())
    if not (loss.requires_grad and loss.isfinite()):
        return None
    parts = torch.autograd.grad(loss, weights, materialize_grads=True)
    gradient = probe.layout.parameters.join([part.to_dense() for part in parts])
    return gradient if gradient.isfinite().all() else None


def _has_rows(batch: Collated) -> bool:
    """Whether each of its tensors has a row for each sample, unlike a batch of joined graphs."""
    leaves = tree_leaves(batch)
    return all(isinstance(v, Tensor) and v.shape[:1] == batch.targets.shape[:1] for v in leaves)


def _rows_of(batch: Collated, rows: Integers) -> Collated:
    return batch.map(lambda values: values[rows])


def _agree(one: Tensor, other: Tensor) -> bool:
    if one.shape != other.shape or not one.is_floating_point():
        return torch.equal(one, other)
    one, other = one.nan_to_num(0, 0, 0), other.nan_to_num(0, 0, 0)
    return bool((one - other).norm() <= _ROUNDING * one.norm())
