"""The 8x8 handwritten digits that ship with scikit-learn."""

from importlib.metadata import distribution

import numpy as np
import torch

from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling


class Digits(DataSource):
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak); needs no download."""

    def load(self, wanted: Wanted) -> RawData:
        # Importing scikit-learn takes longer than the whole demo trains.
        file = distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")
        table = np.loadtxt(str(file), np.uint8, delimiter=",")
        pixels, labels = table[:, :-1].copy(), table[:, -1]
        images = torch.from_numpy(pixels).reshape(-1, 1, 8, 8)
        spec = DataSpec(
            kind="image",
            input_shape=(1, 8, 8),
            classes=tuple("0123456789"),
            input_scaling=Scaling(divisor=16),
        )
        return RawData(spec, Samples(images, torch.from_numpy(labels).long()))
