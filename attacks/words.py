"""The tokens that a client's texts held, read off the embedding table's update."""

import torch
from torch import Tensor, nn

from fedsim.core.errors import InputError

from .layers import forward_with_hook, layers_of
from .observation import Observation

_NOISE_DEVIATIONS = 6


def infer_words(view: Observation) -> Tensor:
    """The ids whose rows moved by more than the known terms, rounding and any noise explain."""
    tokens = torch.zeros(2, *view.space.spec.input_shape, dtype=torch.int64)
    calls: list[tuple[nn.Module, Tensor]] = []
    forward_with_hook(view, view.start, tokens, lambda *call: calls.append(call))
    tables = [
        m for m, given in calls if isinstance(m, nn.Embedding | nn.EmbeddingBag) and not given.any()
    ]
    users = [p for _, p in view.model.module.named_parameters(remove_duplicate=False)]
    if not tables or sum(parameter is tables[0].weight for parameter in users) > 1:
        raise InputError(
            "Words can be read only from a trainable embedding table that no other layer shares, "
            "and no attack here recovers tokens without one."
        )
    place = next(layer.parts["weight"] for layer in layers_of(view) if layer.module is tables[0])
    moved = view.split(view.mean_gradient)[place].norm(dim=1)
    curvature, offset = view.affine()
    threshold = torch.zeros_like(moved)
    if curvature or offset.any():
        size = view.split(view.start)[place].norm(dim=1)
        threshold += 4 * torch.finfo(moved.dtype).eps * size / view.settings.lr
    if view.defence is not None or (curvature and not view.settings.is_plain_sgd):
        # Most rows are unused, so the median and the spread around it are those of the noise.
        deviation = 1.48 * (moved - moved.median()).abs().median()
        threshold += moved.median() + _NOISE_DEVIATIONS * deviation
    return torch.nonzero(moved > threshold)[:, 0]
