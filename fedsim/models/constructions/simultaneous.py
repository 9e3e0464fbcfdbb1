"""Simultaneous control: one flow that takes every point to its own goal."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike

from fedsim.core.errors import InputError
from fedsim.core.randomness import generator
from fedsim.data.points import (
    Matrix,
    as_points,
    require_distinct,
    separating_direction,
    smallest_gap,
)
from fedsim.models.constructions.shears import Shears, apply_to, flow_of
from fedsim.models.controlled_flow import ControlledFlow

_DRAWS = 20
# Errors, as shares of the clouds' extent.
_GOOD_ENOUGH = 1e-10
_TOLERATED = 1e-6


def bound_on_pieces(points: int, width: int) -> int:
    return 2 * math.ceil(points / width)


def simultaneous_control(
    points: ArrayLike, goals: ArrayLike, width: int = 1, seed: int = 0
) -> ControlledFlow:
    """A ReLU flow of at most 2 ceil(N / width) pieces that takes each point to its goal.

    A sweep along a unit vector a moves each x_i by any D_i perpendicular to a: as a function of
    s = a.x, its displacement is the broken line through the (s_i, D_i), a neuron for each bend.
    Two sweeps at right angles reach any goals. One is enough if all displacements are perpendicular
    to a direction that tells the points apart, which as a rule holds when d > N.

    The order of complexity is that of Ruiz-Balet and Zuazua (2023) and of Álvarez-López, Slimane
    and Zuazua (2024); the weights are not theirs.
    """
    points, goals = as_points(points, "points"), as_points(goals, "goals")
    if points.shape != goals.shape or width < 1:
        raise InputError("Give as many goals as points, of one dimension, and a width from 1.")
    if points.shape[1] == 1:
        raise InputError(
            "On a line a flow cannot take points past each other. Add a coordinate, as "
            "model.lift = true does."
        )
    require_distinct(points, "points", "a flow takes a point to one place only")
    require_distinct(goals, "goals", "a flow never brings two points together")
    extent = np.ptp(np.concatenate([points, goals]), axis=0).max() or 1.0
    best, least = None, math.inf
    for sweeps in _attempts(points, goals, width, generator(seed, "simultaneous control")):
        flow = flow_of(sweeps, width, "relu")
        error = np.abs(apply_to(flow, points) - goals).max() / extent
        if error < least:
            best, least = flow, error
        if least <= (_TOLERATED if len(sweeps) == 1 else _GOOD_ENOUGH):
            break
    if best is None or least > _TOLERATED:
        raise InputError(
            f"In float64 the best of {_DRAWS} constructions misses a goal by {least * extent:.2g}: "
            "the points, or the goals, lie too close together. Use fewer."
        )
    return best


def _attempts(
    points: Matrix, goals: Matrix, width: int, random: np.random.RandomState
) -> Iterator[list[Shears]]:
    from scipy.linalg import null_space

    moves = goals - points
    if len(unused := null_space(np.linalg.qr(moves, mode="r")).T):
        direction = separating_direction(points, unused, random)
        if smallest_gap(points, direction) > 0:
            yield [_sweep(points, moves, direction)]
    for _ in range(_DRAWS):
        u = separating_direction(points, np.eye(points.shape[1]), random)
        v = separating_direction(goals, null_space(u[None]).T, random)
        if smallest_gap(points, u) > 0:
            first = _sweep(points, moves, u)
            halfway = apply_to(flow_of([first], width, "relu"), points)
            if smallest_gap(halfway, v) > 0:
                yield [first, _sweep(halfway, goals - halfway, v)]


def _sweep(points: Matrix, moves: Matrix, a: Matrix) -> Shears:
    """Moves each point by the part of its row of `moves` that is perpendicular to `a`."""
    order = np.argsort(points @ a)
    places, moves = points[order] @ a, moves[order] - np.outer(moves[order] @ a, a)
    bends = np.concatenate([[places[0] - (np.ptp(places) or 1)], places])
    slopes = np.diff(moves, axis=0, prepend=0) / np.diff(bends)[:, None]
    return Shears(np.diff(slopes, axis=0, prepend=0), np.tile(a, (len(points), 1)), -bends[:-1])
