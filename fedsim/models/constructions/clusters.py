"""Classification by clusters: lifting one class above the other, d points at a time."""

import math
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, generator
from fedsim.data.points import Matrix, as_labels, as_points, require_distinct
from fedsim.models.constructions.shears import Shears, apply_to, flow_of
from fedsim.models.controlled_flow import OdeNetwork, affine

Slab = Literal["clipped", "relu"]

# A slab's neurons are weight * e * sigma(slope * h/g + shift), which add up to 0 where |h| >= g.
_NEURONS: dict[Slab, tuple[tuple[float, float, float], ...]] = {
    "clipped": ((1, 2, 2), (-1, 2, -1)),
    "relu": ((1, 1, 1), (-2, 1, 0), (1, 1, -1)),
}
_SIDE = 0.9  # of the cube that the points are scaled into, which leaves a margin below x_d = 1
_CANDIDATES = 24
_NARROWEST_SLAB = 1e-10


def bound_on_pieces(lifted: int, dimension: int, activation: Slab) -> int:
    return len(_NEURONS[activation]) * math.ceil(lifted / dimension)


def cluster_classifier(
    points: ArrayLike, labels: ArrayLike, activation: Slab = "clipped", seed: int = 0
) -> OdeNetwork:
    """A flow of width 1 that separates two classes, with a readout of their two scores.

    The points are scaled into [0, 1)^d. The m points of the smaller class are lifted above x_d = 1
    in groups of d, each by moving a thin slab around the hyperplane through it. That takes
    2 ceil(m/d) pieces with the clipped activation (Álvarez-López, Orive-Illera and Zuazua 2023) and
    3 ceil(m/d) with ReLU, whose pieces cancel badly.
    """
    points = as_points(points, "points")
    labels = as_labels(labels, len(points))
    if set(labels.tolist()) != {0, 1} or points.shape[1] < 2:
        raise InputError(
            "Classification by clusters takes two classes, and two or more features. The width-2 "
            "classifier takes any number of either."
        )
    require_distinct(points, "points", "the construction needs them in general position")
    scale = _SIDE / np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    lift = affine(np.diag(scale), -scale * points.min(axis=0))
    smaller = int(2 * labels.sum() <= len(labels))
    positions = apply_to(lift, points)
    waiting, staying = np.flatnonzero(labels == smaller), np.flatnonzero(labels != smaller)
    random, slabs = generator(seed, "clusters"), []
    while len(waiting):
        group, slab = _next_slab(positions, waiting, staying, activation, random)
        slabs.append(slab)
        positions = apply_to(flow_of([slab], 1, activation), positions)
        waiting = np.setdiff1d(waiting, group)
    signs = np.array([-1.0, 1.0] if smaller else [1.0, -1.0])
    readout = affine(np.outer(signs, np.eye(points.shape[1])[-1]), -signs)
    network = OdeNetwork(lift, flow_of(slabs, 1, activation), readout)
    if wrong := np.count_nonzero(apply_to(network, points).argmax(axis=1) != labels):
        remedy = "Use fewer points" if activation == "clipped" else 'Use the activation "clipped"'
        raise InputError(f"Rounding in float64 leaves {wrong:,} points misclassified. {remedy}.")
    return network


def _next_slab(
    positions: Matrix,
    waiting: Integers,
    staying: Integers,
    activation: Slab,
    random: np.random.RandomState,
) -> tuple[Integers, Shears]:
    """Try random groups, and return the one whose slab is widest and most upright."""
    dimension = positions.shape[1]
    best, quality = None, _NARROWEST_SLAB
    for _ in range(_CANDIDATES):
        group = random.permutation(waiting)[:dimension]
        # A short last group is filled up with random directions.
        spans = random.standard_normal((dimension - 1, dimension))
        spans[: len(group) - 1] = positions[group[1:]] - positions[group[0]]
        a = np.linalg.qr(spans.T, mode="complete")[0][:, -1]
        others = np.concatenate([staying, np.setdiff1d(waiting, group)])
        g = np.abs((positions[others] - positions[group[0]]) @ a).min() / 2
        if g * (1 - a[-1] ** 2) > quality:
            best, quality = (group, a, g), g * (1 - a[-1] ** 2)
    if best is None:
        raise InputError(
            f"The points are not in general position: every hyperplane tried through {dimension} "
            "of the smaller class meets another point, or is level. The width-2 classifier takes "
            "any distinct points."
        )
    group, a, g = best
    e = np.eye(dimension)[-1] - a[-1] * a
    e *= (2 - positions[group, -1].min()) / e[-1]
    weights, slopes, shifts = np.array(_NEURONS[activation], float).T
    offset = -a @ positions[group[0]]
    return group, Shears(
        np.outer(weights, e), np.outer(slopes / g, a), slopes * offset / g + shifts
    )
