"""The `[selection]` section: which of its samples each client keeps."""

import logging
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np
from numpy.random import RandomState
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.randomness import Integers, generator
from fedsim.data.coresets.curvature import Rule, curvature_points
from fedsim.data.coresets.mesh import mesh_points
from fedsim.data.dataset import Dataset
from fedsim.data.pairing import assign_nearest
from fedsim.data.samples import ClientData

logger = logging.getLogger(__name__)

Floats = NDArray[np.float64]


class Selection(Options):
    """Every client keeps all its samples."""

    def apply(self, data: Dataset, owners: Integers, seed: int) -> tuple[Dataset, Integers]:
        """The data with only the kept training samples, and their owners."""
        return data, owners


class _Coreset(Selection):
    points: int = Field(20, ge=2)
    """How many samples each client keeps. One that has fewer keeps them all."""

    def apply(self, data: Dataset, owners: Integers, seed: int) -> tuple[Dataset, Integers]:
        shares = ClientData.from_owners(data.train, owners, owners.max() + 1)
        if shares.sizes.max() <= self.points:
            logger.warning(
                "selection.kind has no effect: no client has more than the %s samples of "
                "selection.points.",
                f"{self.points:,}",
            )
        kept = [
            rows if len(rows) <= self.points else self._keep(data, rows, generator(seed, "few", c))
            for c, rows in enumerate(np.split(shares.indices, shares.offsets[1:-1]))
        ]
        rows = np.sort(np.concatenate(kept))
        return replace(data, train=data.train[rows], groups=None), owners[rows]

    @abstractmethod
    def _keep(self, data: Dataset, rows: Integers, random: RandomState) -> Integers: ...


class Random(_Coreset):
    """Experimental: each client keeps a few samples, drawn at random."""

    def _keep(self, data: Dataset, rows: Integers, random: RandomState) -> Integers:
        return random.permutation(rows)[: self.points]


class _FunctionCoreset(_Coreset):
    dimensions: ClassVar[tuple[int, ...]]

    def apply(self, data: Dataset, owners: Integers, seed: int) -> tuple[Dataset, Integers]:
        spec = data.spec
        fits = spec.input_shape in [(d,) for d in self.dimensions] and len(spec.targets) == 1
        if spec.classes or not fits or data.train.in_memory().inputs.isnan().any():
            raise InputError(
                "selection.kind: this takes a regression with one target, no empty cell, and "
                f'inputs of dimension {" or ".join(map(str, self.dimensions))}. "random" takes any.'
            )
        return super().apply(data, owners, seed)

    def _keep(self, data: Dataset, rows: Integers, random: RandomState) -> Integers:
        own = data.train[rows].in_memory()
        inputs, targets = (t.double().numpy() for t in (data.spec.expand(own.inputs), own.targets))
        places, first, place_of = np.unique(inputs, axis=0, return_index=True, return_inverse=True)
        if len(places) <= self.points:
            return rows[first]
        means = np.bincount(place_of, targets[:, 0]) / np.bincount(place_of)
        return rows[first[self._choose(places, means)]]

    @abstractmethod
    def _choose(self, places: Floats, values: Floats) -> Integers:
        """Which of these distinct, sorted places to keep."""


class Grid(_FunctionCoreset):
    """Experimental: each client keeps the samples nearest to an even, square grid."""

    dimensions = (1, 2)

    def _choose(self, places: Floats, values: Floats) -> Integers:
        dimension = places.shape[1]
        side = int(self.points ** (1 / dimension) + 1e-9)
        axes = np.linspace(places.min(axis=0), places.max(axis=0), side).T
        return assign_nearest(np.stack(np.meshgrid(*axes), -1).reshape(-1, dimension), places)


class Curvature(_FunctionCoreset):
    """Experimental: each client keeps samples where its function of one input bends.

    The derivatives are differences between its samples, so these must be dense and without noise.
    """

    rule: Rule = "classical"
    """The points' density: |f''|^(2/5), or the "authors"' |f''| / (1 + f'^2)."""
    floor: NonNegativeFloat = 0.01
    """Added to the density, as a share of its mean, so that no stretch goes without points."""

    dimensions = (1,)

    def _choose(self, places: Floats, values: Floats) -> Integers:
        wanted = curvature_points(places[:, 0], values, self.points, self.rule, self.floor)
        return assign_nearest(wanted[:, None], places)


class Mesh(_FunctionCoreset):
    """Experimental: each client simplifies the surface of its function of two inputs."""

    dimensions = (2,)

    def _choose(self, places: Floats, values: Floats) -> Integers:
        return mesh_points(places, values, self.points)
