"""The span of a layer's inputs, read off its update.

A dense or convolutional layer's gradient is a sum of (error) x (input) products. So while the layer
has more live outputs than it saw inputs, the row space of its update is the span of those inputs,
after any number of SGD steps and whatever the labels.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..cases.observation import Observation
from ..client.layers import AttackedLayer, forward_with_hook, layers_of

_NEGLIGIBLE = 1e-4
_CLEAR_GAP = 0.2
_MOST_INPUTS = 512


@dataclass(frozen=True)
class RowSpace:
    layer: AttackedLayer
    shape: torch.Size
    """That of the layer's input, for one sample."""
    sees_inputs: bool
    """Whether the layer is dense, and takes the model's flattened input."""
    centred: bool
    """Whether the errors sum to zero, as before BatchNorm. The span is then of centred inputs."""
    basis: Tensor
    """Orthonormal rows, in float64."""
    values: Tensor
    """Their singular values."""
    is_checked: bool
    """Whether the update had rank to spare, and left it unused."""

    @property
    def is_affine(self) -> bool:
        """Whether it is spanned by one vector [input, 1] a sample, which fixes their scale."""
        return len(self.shape) == 1 and "bias" in self.layer.parts and not self.centred

    def patches(self, inputs: Tensor) -> Tensor:
        rows = self.layer.patches(inputs).flatten(0, 1)
        return rows - rows.mean(dim=0) if self.centred else rows

    def distance(self, inputs: Tensor) -> Tensor:
        """The root mean square sine between the basis and the span of these inputs' patches."""
        rows = self.patches(inputs)
        gram = rows @ rows.T
        ridge = 1e-4 * gram.diagonal().mean().detach() + 1e-20
        root = torch.linalg.cholesky(gram + ridge * torch.eye(len(gram)).to(gram))
        inside = torch.linalg.solve_triangular(root, rows @ self.basis.T.to(rows), upper=False)
        weights = (self.values.sqrt() / self.values.sqrt().sum()).to(rows)
        distance: Tensor = (1 - inside.square().sum(dim=0) @ weights).clamp(min=1e-6).sqrt()
        return distance


def row_spaces(views: Sequence[Observation], generator: torch.Generator) -> list[RowSpace]:
    """Those of the layers whose update gives their inputs' span, in the order of their calls.

    The first layer sees the same inputs in every round, so its rows add up over the rounds. For
    the other layers only the last round counts.
    """
    view = views[-1]
    if view.settings.optimizer != "sgd":
        return []
    layers = {layer.module: layer for layer in layers_of(view) if layer.is_product}
    calls: list[tuple[nn.Module, Tensor]] = []
    inputs = view.space.to_model(view.space.synthetic_inputs(2, generator))
    forward_with_hook(view, view.start, inputs, lambda m, x: calls.append((m, x.clone())))
    times, found = Counter(module for module, _ in calls), []
    for (module, given), following in zip(calls, [*calls[1:], None], strict=True):
        if module in layers and times[module] == 1 and len(given) == len(inputs):
            centred = following is not None and _subtracts_batch_mean(following[0])
            first = given.shape == inputs.flatten(1).shape and given.equal(inputs.flatten(1))
            found.append(
                _row_space(views if first else [view], layers[module], given, first, centred)
            )
    return [space for space in found if space is not None]


def _subtracts_batch_mean(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training


def _row_space(
    views: Sequence[Observation],
    layer: AttackedLayer,
    given: Tensor,
    sees_inputs: bool,
    centred: bool,
) -> RowSpace | None:
    view, each = views[-1], [layer.matrix(own.split(own.mean_gradient)).double() for own in views]
    matrix = torch.cat([rows / rows.norm().clamp(min=1e-300) for rows in each])
    lengths = matrix.norm(dim=1)
    live = int((lengths > _NEGLIGIBLE * lengths.max()).sum())
    rank = (
        view.samples * layer.patches(given).shape[1] - centred * view.steps_per_epoch * view.clients
    )
    if not 0 < rank <= min(live, matrix.shape[1] - 1, _MOST_INPUTS):
        return None
    _, values, basis = torch.linalg.svd(matrix, full_matrices=False)
    has_spare = rank + centred < live
    # A hidden layer's inputs drift from one epoch to the next, which adds lesser directions.
    epochs = 1 if sees_inputs else math.ceil(view.steps / view.steps_per_epoch)
    beyond = min(rank * epochs, (rank + min(live, len(values) - 1)) // 2)
    if has_spare and values[beyond] > _CLEAR_GAP * values[rank // 2]:
        return None
    return RowSpace(
        layer, given.shape[1:], sees_inputs, centred, basis[:rank], values[:rank], has_spare
    )
