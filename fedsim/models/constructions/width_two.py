"""A ReLU network of width 2 that classifies any distinct points."""

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from fedsim.core.errors import InputError
from fedsim.core.randomness import generator
from fedsim.data.points import as_labels, as_points, require_distinct, separating_direction
from fedsim.models.controlled_flow import affine

_FIRST_GOAL = 3.0


class NarrowNetwork(nn.Module):
    """Dense ReLU layers of two neurons each, and a linear readout."""

    def __init__(
        self, first: nn.Linear, weights: Tensor, biases: Tensor, readout: nn.Linear
    ) -> None:
        super().__init__()
        self.first, self.readout = first, readout
        self.weights, self.biases = nn.Parameter(weights), nn.Parameter(biases)

    @property
    def layers(self) -> int:
        return len(self.weights) + 2

    def forward(self, inputs: Tensor) -> Tensor:
        state = self.first(inputs.flatten(1)).relu()
        for weight, bias in zip(self.weights, self.biases, strict=True):
            state = nn.functional.linear(state, weight, bias).relu()
        scores: Tensor = self.readout(state)
        return scores


def bound_on_layers(points: int, classes: int) -> int:
    return 2 * points + 4 * classes - 1


@torch.no_grad()
def width_two_classifier(
    points: ArrayLike, labels: ArrayLike, classes: int = 0, seed: int = 0
) -> NarrowNetwork:
    """N + 2 layers whose highest score is each point's label; there are at least `classes` scores.

    The points are projected into [1, 2]. Then a layer (u, v) = (relu(t - c), relu(c - t)) cuts off
    the leftmost, and t = u + gain v throws it to 3 + its label while the others keep their order.
    Hernández and Zuazua (arXiv 2409.06555) need at most 2N + 4M - 1 layers. The network memorises
    with huge weights, needs float64, and does not generalise.
    """
    points = as_points(points, "points")
    labels = as_labels(labels, len(points))
    require_distinct(points, "points", "the construction needs distinct ones")
    direction = separating_direction(points, np.eye(points.shape[1]), generator(seed, "width 2"))
    along = points @ direction
    scale = 1 / (np.ptp(along) or 1)
    first = affine(np.stack([scale * direction, 0 * direction]), [1 - scale * along.min(), 0])

    order = np.argsort(along)
    state = first(torch.from_numpy(points[order])).relu()
    goals = (_FIRST_GOAL + labels[order]).tolist()
    weights, biases = state.new_empty(len(points), 2, 2), state.new_empty(len(points), 2)
    gain = origin = 0.0  # t is the position less `origin`
    for k, goal in enumerate(goals):
        leftmost = state[k : k + 2] @ state.new_tensor([1, gain])
        cut = float(leftmost.mean()) if k + 1 < len(points) else _FIRST_GOAL - origin
        weights[k] = state.new_tensor([[1, gain], [-1, -gain]])
        biases[k] = state.new_tensor([-cut, cut])
        state = nn.functional.linear(state, weights[k], biases[k]).relu()
        origin += cut
        gain = float((goal - origin) / state[k, 1])

    # Score j is j y - j^2/2, which is highest at the j nearest to y = t + origin - 3.
    j = np.arange(max(classes, labels.max() + 1), dtype=np.float64)
    readout = affine(np.outer(j, [1, gain]), j * (origin - _FIRST_GOAL) - j**2 / 2)
    network = NarrowNetwork(first, weights, biases, readout)
    scores = network(torch.from_numpy(points))
    if not scores.isfinite().all() or (scores.argmax(dim=1).numpy() != labels).any():
        raise InputError("Some points lie too close together to be told apart. Remove them.")
    return network
