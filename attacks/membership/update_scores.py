"""How strongly an update suggests that a sample was among those behind it."""

import torch
from torch import Tensor

from fedsim.data.samples import Samples

from ..observation import Observation
from ..span.row_space import RowSpace, row_spaces
from .likelihood import log_likelihood_ratios
from .sample_gradients import by_layer, one_by_one

_MOST_ONE_BY_ONE = 500


def score_candidates(
    view: Observation, candidates: Samples, public: Samples, generator: torch.Generator
) -> tuple[str, Tensor]:
    """The test's name, and a score that is higher for members.

    The test follows from the model and the update alone. `public` samples calibrate it.
    """
    gradients = None
    if view.space.spec.kind != "tokens":  # whose embedding rows tell the most
        for span in row_spaces(view, generator):
            if span.sees_inputs and span.is_affine and span.is_checked:
                return "the first layer's span", -_distances(view, span, candidates)
        gradients = by_layer(view, public)
    if gradients is None:
        gradients, public = one_by_one(view), public[:_MOST_ONE_BY_ONE]
    return "likelihood ratio", log_likelihood_ratios(gradients, view.samples, candidates, public)


def _distances(view: Observation, span: RowSpace, candidates: Samples) -> Tensor:
    """A member lies in the span of the first layer's update."""
    rows = span.patches(view.space.to_model(candidates.inputs).flatten(1)).double()
    distances: Tensor = (rows - rows @ span.basis.T @ span.basis).norm(dim=1)
    return distances
