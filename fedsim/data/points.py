"""Validation and geometry of the points that constructions and pairings take."""

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from fedsim.core.errors import InputError

Matrix = NDArray[np.float64]


def as_points(values: ArrayLike, what: str) -> Matrix:
    points = np.array(
        values.detach().numpy() if isinstance(values, torch.Tensor) else values, np.float64
    )
    if points.ndim != 2 or not points.size or not np.isfinite(points).all():
        raise InputError(f"The {what} must be a matrix of finite numbers, with a row for each.")
    return points


def as_labels(values: ArrayLike, count: int) -> NDArray[np.int64]:
    labels = np.asarray(values)
    if labels.shape != (count,) or labels.dtype.kind not in "iub" or labels.min() < 0:
        raise InputError("The labels must be whole numbers from 0, one for each point.")
    return labels.astype(np.int64)


def require_distinct(points: Matrix, what: str, reason: str) -> None:
    _, first, inverse = np.unique(points, axis=0, return_index=True, return_inverse=True)
    for later in np.flatnonzero(first[inverse] != np.arange(len(points))):
        raise InputError(
            f"{what.capitalize()} {first[inverse[later]] + 1} and {later + 1} (counting from 1) "
            f"are the same, and {reason}. Remove one of them."
        )


def smallest_gap(points: Matrix, direction: Matrix) -> float:
    """How well `direction` tells the points apart."""
    return float(np.diff(np.sort(points @ direction)).min(initial=np.inf))


def separating_direction(points: Matrix, basis: Matrix, random: np.random.RandomState) -> Matrix:
    """The best of some random unit vectors in the span of the orthonormal rows of `basis`."""
    candidates = random.standard_normal((32, len(basis))) @ basis
    candidates /= np.linalg.norm(candidates, axis=1, keepdims=True)
    best: Matrix = max(candidates, key=lambda direction: smallest_gap(points, direction))
    return best
