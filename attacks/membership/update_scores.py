"""How strongly an update suggests that a sample was among those behind it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..cases.observation import Observation
from ..span.row_space import RowSpace, row_spaces
from ..text.words import has_word_table
from .likelihood import log_likelihood_ratios
from .model_scores import negative_losses
from .sample_gradients import by_layer, one_by_one

_MOST_ONE_BY_ONE = 500
_MOST_PARAMETERS = 5_000_000  # beyond that, a gradient for each candidate takes too long
_SPAN = "the first layer's span"

Test = tuple[str, Tensor]
"""Its name, and a score for each candidate that is higher for members."""


def score_candidates(
    view: Observation, candidates: Samples, public: Samples, generator: torch.Generator
) -> Test:
    """The test follows from the model and the update alone. `public` samples calibrate it."""
    gradients = None
    if (span := _first_span([view], generator)) is not None:
        return _SPAN, -_distances(view, span, candidates)
    if view.start.numel() > _MOST_PARAMETERS and view.space.is_text:
        return "the fall of the loss", _fall_of_the_loss(view, candidates)
    if not has_word_table(view):  # whose rows tell the most
        gradients = by_layer(view, public)
    if gradients is None:
        gradients, public = one_by_one(view), public[:_MOST_ONE_BY_ONE]
    return "likelihood ratio", log_likelihood_ratios(gradients, view.samples, candidates, public)


def combined_scores(
    views: Sequence[Observation], alone: list[Test], candidates: Samples, generator: torch.Generator
) -> Test:
    """Of all rounds together, given each round's own. Their standard scores add up."""
    if len(views) == 1:
        return alone[0]
    if (span := _first_span(views, generator)) is not None:
        return _SPAN, -_distances(views[-1], span, candidates)
    scores = torch.stack([own.double().nan_to_num() for _, own in alone])
    standard = (scores - scores.mean(dim=1, keepdim=True)) / (
        scores.std(dim=1, keepdim=True) + 1e-300
    )
    return alone[-1][0], standard.sum(dim=0)


def _first_span(views: Sequence[Observation], generator: torch.Generator) -> RowSpace | None:
    spans = [] if views[0].space.is_text else row_spaces(views, generator)
    return next((s for s in spans if s.sees_inputs and s.is_affine and s.is_checked), None)


def _fall_of_the_loss(view: Observation, candidates: Samples) -> Tensor:
    """It is about the product of the update and a candidate's gradient, in two forward passes."""
    scores = []
    for weights in (view.start, view.end):
        view.model.write(weights, view.buffers)
        scores.append(negative_losses(view.model, view.space, candidates))
    return scores[1] - scores[0]


def _distances(view: Observation, span: RowSpace, candidates: Samples) -> Tensor:
    """A member lies in the span of the first layer's update."""
    rows = span.patches(view.space.to_model(candidates.inputs).flatten(1)).double()
    distances: Tensor = (rows - rows @ span.basis.T @ span.basis).norm(dim=1)
    return distances
