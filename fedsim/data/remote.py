"""Dummy samples for data that is on other machines."""

from dataclasses import dataclass

import numpy as np
import torch

from fedsim.core.randomness import Integers
from fedsim.data.dataset import Dataset
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec

_DUMMIES = 8


def made_up_samples(spec: DataSpec) -> Samples:
    """A few unscaled samples of the right form, to try a model on."""
    generator = torch.Generator().manual_seed(0)
    uniform = torch.rand(_DUMMIES, *spec.input_shape, generator=generator)
    inputs = (2 * uniform).long() if spec.kind == "tokens" else spec.input_scaling.undo(uniform)
    if spec.classes:
        return Samples(inputs, torch.arange(_DUMMIES) % 2)
    return Samples(inputs, spec.target_scaling.undo(torch.zeros(_DUMMIES, spec.outputs)))


@dataclass(frozen=True)
class Remote:
    """All that a server knows of its devices' data."""

    spec: DataSpec
    held_out: dict[str, Samples]
    """The server's own samples, unscaled."""
    sizes: Integers

    def stand_in(self) -> tuple[Dataset, Integers, int]:
        """Dummy data for every device, each sample's owner, and the number of devices."""
        rows = np.arange(_DUMMIES * len(self.sizes))
        train = made_up_samples(self.spec)[rows % _DUMMIES]
        return (Dataset(self.spec, train, self.held_out, None), rows // _DUMMIES, len(self.sizes))
