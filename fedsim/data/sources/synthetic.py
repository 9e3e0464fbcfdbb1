"""The linear regression of the FedADMM-InSa paper."""

import numpy as np
import torch
from pydantic import NonNegativeFloat, PositiveInt

from fedsim.core.limits import require_memory
from fedsim.core.randomness import generator
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec

_BLOCK_VALUES = 2**22


class Synthetic(DataSource):
    """Linear regression with a third of the rows each from N(0, 1), t(5) and U(-5, 5).

    The target is x.w plus noise, with w drawn from N(0, 1/features).
    """

    samples: PositiveInt = 3000
    """Rows, before any are held out."""
    features: PositiveInt = 20
    """Columns."""
    noise: NonNegativeFloat = 0.1
    """The deviation of the Gaussian noise on the targets."""

    def load(self, wanted: Wanted) -> RawData:
        needed, what = 12 * self.samples * self.features, "data.samples: so many rows"
        require_memory(needed, what, "Lower it, or data.features.")
        random = generator(wanted.seed, "synthetic")
        weights = random.standard_normal(self.features) / np.sqrt(self.features)
        inputs = np.empty((self.samples, self.features), np.float32)
        targets = self.noise * random.standard_normal(self.samples)
        step = 3 * max(1, _BLOCK_VALUES // (3 * self.features))
        for start in range(0, self.samples, step):
            block = inputs[start : start + step]
            block[0::3] = random.standard_normal(block[0::3].shape)
            block[1::3] = random.standard_t(5, block[1::3].shape)
            block[2::3] = random.uniform(-5, 5, block[2::3].shape)
            targets[start : start + step] += np.einsum("nf,f->n", block, weights)
        spec = DataSpec(kind="tensor", input_shape=(self.features,), targets=("y",))
        samples = Samples(torch.from_numpy(inputs), torch.from_numpy(targets).float()[:, None])
        return RawData(spec, samples)
