"""Two classes in the plane that no line separates."""

from abc import abstractmethod

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat

from fedsim.core.randomness import Integers, generator
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec

Points = NDArray[np.complex128]


class _Curves(DataSource):
    samples: int = Field(2000, ge=2)
    """Points, before any are held out."""
    noise: NonNegativeFloat = 0.1
    """The deviation of the Gaussian noise around the curves."""

    @abstractmethod
    def _on_curves(self, along: NDArray[np.float64], labels: Integers) -> Points:
        """The point that lies a share `along` of the way on each label's curve, as x + iy."""

    def load(self, wanted: Wanted) -> RawData:
        random, labels = generator(wanted.seed, "curves"), np.arange(self.samples) % 2
        exact = self._on_curves(random.random_sample(self.samples), labels)
        points = random.normal(np.column_stack([exact.real, exact.imag]), self.noise)
        spec = DataSpec(kind="tensor", input_shape=(2,), classes=("0", "1"))
        return RawData(spec, Samples(torch.from_numpy(points), torch.from_numpy(labels)))


class Moons(_Curves):
    """Two interleaved half circles, shaped as scikit-learn's."""

    def _on_curves(self, along: NDArray[np.float64], labels: Integers) -> Points:
        arc: Points = np.exp(1j * np.pi * along)
        return np.where(labels, 1 + 0.5j - arc, arc)


class Circles(_Curves):
    """A circle of radius 1/2 inside one of radius 1."""

    def _on_curves(self, along: NDArray[np.float64], labels: Integers) -> Points:
        circle: Points = np.exp(2j * np.pi * along)
        return np.where(labels, circle / 2, circle)


class Spirals(_Curves):
    """Two spirals that wind around each other, one unit apart."""

    turns: PositiveFloat = 1.25
    """How often each goes around."""

    def _on_curves(self, along: NDArray[np.float64], labels: Integers) -> Points:
        turned = self.turns * np.sqrt(along)  # about evenly along the arc
        arm: Points = (0.5 + 2 * turned) * np.exp(2j * np.pi * turned)
        return np.where(labels, -arm, arm)
