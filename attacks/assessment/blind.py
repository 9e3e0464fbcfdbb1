"""Guesses that ignore the update. An attack has shown a leak only if it beats them all."""

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.case import Case
from ..client.labels import apportion

DATA_MEAN, CLASS_MEANS, UNRELATED = "the data's mean", "class means", "unrelated samples"
WEAK_BASELINE = (
    "There are no unrelated samples to compare with, so the only blind guess is the data's mean. "
    "Class means would score higher."
)


def blind_inputs(case: Case, truth: Samples) -> dict[str, Tensor]:
    """The class means are given the true labels, which favours them."""
    if case.reference is None:
        return {DATA_MEAN: case.view.space.mean_input(len(truth))}
    inputs, labels = case.reference.samples.tensors
    mean = inputs.mean(dim=0)
    guesses = {DATA_MEAN: mean.expand_as(truth.inputs)}
    if case.view.space.has_classes:
        means = {label: inputs[labels == label].mean(dim=0) for label in labels.unique().tolist()}
        guesses[CLASS_MEANS] = torch.stack([means.get(n, mean) for n in truth.targets.tolist()])
    return guesses | {UNRELATED: inputs[torch.arange(len(truth)) % len(inputs)]}


def blind_labels(case: Case) -> Tensor:
    """Counts in proportion to the label prior, or equal ones if that is not known."""
    shares = torch.ones(len(case.view.space.spec.classes))
    if case.reference is not None:
        shares = case.reference.samples.targets.bincount(minlength=len(shares))
    return torch.repeat_interleave(apportion(shares, case.view.samples))
