"""Analytic objectives. A client's "samples" are the terms of its function."""

from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import torch
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.randomness import generator
from fedsim.data.labels import Groups
from fedsim.data.samples import Samples
from fedsim.data.source import AnalyticObjective, DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec

_DEFAULT_CLIENTS = 10

# One row for each of the four Gaussians: height, a, b, c, centre x, centre y.
_MULLER_BROWN = [
    [-200, -1, 0, -10, 1, 0],
    [-100, -1, 0, -10, 0, 0.5],
    [-170, -6.5, 11, -6.5, -0.5, 1.5],
    [15, 0.7, 0.6, 0.7, -1, 1],
]
_MULLER_BROWN_MINIMUM = -146.69951721


def _quadratic(x: Tensor, terms: Tensor) -> Tensor:
    curvature, centre = terms.chunk(2, dim=1)
    return (curvature * (x - centre).square()).sum(dim=1) / 2


def _squared_residual(x: Tensor, terms: Tensor) -> Tensor:
    return ((terms[:, :-1] * x).sum(dim=1) - terms[:, -1]).square() / 2


def _gaussians(x: Tensor, terms: Tensor) -> Tensor:
    height, a, b, c, centre_x, centre_y = terms.unflatten(1, (-1, 6)).unbind(dim=2)
    dx, dy = x[:, :1] - centre_x, x[:, 1:] - centre_y
    return torch.sum(height * torch.exp(a * dx * dx + b * dx * dy + c * dy * dy), dim=1)


class _Analytic(DataSource):
    defaults: ClassVar[dict[str, dict[str, Any]]] = {
        "model": {"name": "point"},
        "partition": {"kind": "column"},
    }

    def _raw_data(
        self,
        function: Callable[[Tensor, Tensor], Tensor],
        terms: Tensor,
        dimension: int,
        minimum: float,
    ) -> RawData:
        """`terms` is `[clients, terms, coefficients]`. The test loss is the clients' mean."""
        spec = DataSpec(
            kind="objective", input_shape=(1,), targets=tuple(f"x{k}" for k in range(dimension))
        )
        rows = terms.flatten(0, 1)
        samples = Samples(torch.zeros(len(rows), 1), rows)
        alike = bool((terms == terms[0]).all())
        owners = np.repeat(np.arange(len(terms)), terms.shape[1])
        test = samples[: terms.shape[1]] if alike else samples
        return RawData(spec, samples, test, Groups(owners), AnalyticObjective(function, minimum))


class Quadratic(_Analytic):
    """Client i minimises curvatures_i sum_k h_k (x_k - centres_i)^2 / 2.

    The eigenvalues h_k rise geometrically from 1 to `condition`.
    """

    dimension: PositiveInt = 2
    """Coordinates of x."""
    condition: float = Field(1.0, ge=1)
    """The Hessian's condition number."""
    curvatures: PositiveFloat | list[PositiveFloat] = 1.0
    """A factor for each client, or one for all."""
    centres: float | list[float] = 1.0
    """Each client's minimiser, the same in every coordinate; or one for all."""

    def unused_options(self) -> dict[str, str]:
        return {} if self.dimension > 1 else {"condition": "one coordinate has one eigenvalue"}

    def load(self, wanted: Wanted) -> RawData:
        counts = {len(v) for v in (self.curvatures, self.centres) if isinstance(v, list)}
        counts |= {wanted.clients} if wanted.clients else set()
        if len(counts) > 1 or 0 in counts:
            raise InputError(
                "data.centres: a list of centres or curvatures needs one entry for each of "
                "partition.clients. Make them as many."
            )
        clients = counts.pop() if counts else _DEFAULT_CLIENTS
        factors, centres = (
            torch.tensor(values, dtype=torch.float64).expand(clients)[:, None]
            for values in (self.curvatures, self.centres)
        )
        eigenvalues = torch.from_numpy(np.geomspace(1, self.condition, self.dimension))
        terms = torch.cat([factors * eigenvalues, centres.expand(-1, self.dimension)], dim=1)
        best = (factors * centres).sum() / factors.sum()
        minimum = _quadratic(best.expand(clients, self.dimension), terms).mean().item()
        return self._raw_data(_quadratic, terms[:, None], self.dimension, minimum)


class LeastSquares(_Analytic):
    """The mean of (a.x - b)^2 / 2 over rows that mini-batches sample from.

    The Hessian's eigenvalues rise geometrically from 1/`condition` to 1.
    """

    rows: PositiveInt = 1000
    """Rows of the problem."""
    dimension: PositiveInt = 20
    """Coordinates of x."""
    condition: float = Field(200.0, ge=1)
    """The Hessian's condition number."""
    noise: NonNegativeFloat = 1.0
    """The deviation of b from a.x at the true x, which makes mini-batch gradients noisy."""
    shared: bool = True
    """Whether every client has all the rows, or an equal part of them."""

    def load(self, wanted: Wanted) -> RawData:
        clients = wanted.clients or _DEFAULT_CLIENTS
        if self.rows < self.dimension or (not self.shared and self.rows % clients):
            raise InputError(
                "data.rows: give at least data.dimension rows and, unless they are shared, a "
                "multiple of the clients."
            )
        random = generator(wanted.seed, "least squares")
        left, _ = np.linalg.qr(random.standard_normal((self.rows, self.dimension)))
        right, _ = np.linalg.qr(random.standard_normal((self.dimension, self.dimension)))
        eigenvalues = np.geomspace(1, 1 / self.condition, self.dimension)
        matrix = left * np.sqrt(self.rows * eigenvalues) @ right
        values = matrix @ random.standard_normal(self.dimension)
        values += self.noise * random.standard_normal(self.rows)
        minimum = np.mean((values - left @ (left.T @ values)) ** 2) / 2
        rows = torch.from_numpy(np.column_stack([matrix, values]))
        terms = rows.expand(clients, -1, -1) if self.shared else rows.unflatten(0, (clients, -1))
        return self._raw_data(_squared_residual, terms, self.dimension, float(minimum))


class MullerBrown(_Analytic):
    """The Müller-Brown surface: three minima and two saddles in the plane, for every client.

    It is so steep that `client.lr` defaults to 1e-4.
    """

    defaults: ClassVar[dict[str, dict[str, Any]]] = _Analytic.defaults | {"client": {"lr": 1e-4}}

    def load(self, wanted: Wanted) -> RawData:
        term = torch.tensor(_MULLER_BROWN, dtype=torch.float64).flatten()
        terms = term.expand(wanted.clients or _DEFAULT_CLIENTS, 1, -1)
        return self._raw_data(_gaussians, terms, 2, _MULLER_BROWN_MINIMUM)
