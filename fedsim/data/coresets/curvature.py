"""Points on a line, placed where a function bends (Lengyel and Borovykh)."""

from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedsim.core.errors import InputError

Rule = Literal["classical", "authors"]


def curvature_points(
    x: ArrayLike, y: ArrayLike, count: int, rule: Rule = "classical", floor: float = 0.01
) -> NDArray[np.float64]:
    """`count` places at the quantiles k / (count - 1) of a density, both ends included.

    The function is known by its values `y` at the ascending places `x`. The authors' density is
    |f''| / (1 + f'^2). The classical |f''|^(2/5) gives linear interpolation the least squared
    error as the points grow. `floor` times the density's mean is added to it.
    """
    from scipy.integrate import cumulative_trapezoid

    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if x.ndim != 1 or x.shape != y.shape or len(x) < 3 or not (np.diff(x) > 0).all() or count < 2:
        raise InputError("Give values at three or more ascending places, and a count from 2.")
    slope = np.gradient(y, x, edge_order=2)
    bend = np.abs(np.gradient(slope, x, edge_order=2))
    if bend.max() * np.ptp(x) <= 1e-9 * np.abs(slope).max():
        return np.linspace(x[0], x[-1], count)  # a straight line, whose bends are only rounding
    density = bend**0.4 if rule == "classical" else bend / (1 + slope**2)
    mass = cumulative_trapezoid(density, x, initial=0)
    mass += floor * mass[-1] * (x - x[0]) / np.ptp(x)
    inner = np.interp(np.linspace(0, mass[-1], count)[1:-1], mass, x)
    return np.concatenate([x[:1], inner, x[-1:]])
