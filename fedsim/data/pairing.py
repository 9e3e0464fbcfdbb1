"""Optimal transport between two clouds of equally many points."""

import numpy as np
from numpy.typing import ArrayLike

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.data.points import as_points


def optimal_pairing(points: ArrayLike, goals: ArrayLike) -> Integers:
    """The goal of each point, such that the sum of the squared distances is least."""
    points, goals = as_points(points, "points"), as_points(goals, "goals")
    if points.shape != goals.shape:
        raise InputError("The two clouds must have equally many points, of one dimension.")
    return assign_nearest(points, goals)


def assign_nearest(points: ArrayLike, candidates: ArrayLike) -> Integers:
    """A distinct candidate for each point, with the least sum of squared distances."""
    from scipy.optimize import linear_sum_assignment
    from scipy.spatial.distance import cdist

    return np.asarray(linear_sum_assignment(cdist(points, candidates, "sqeuclidean"))[1], np.int64)
