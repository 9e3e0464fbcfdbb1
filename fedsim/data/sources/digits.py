"""The 8x8 handwritten digits that ship with scikit-learn."""

import torch

from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling


class Digits(DataSource):
    """1,797 handwritten digits of 8x8 pixels (Alpaydin and Kaynak); needs no download."""

    def load(self, wanted: Wanted) -> RawData:
        from sklearn.datasets import load_digits

        pixels, labels = load_digits(return_X_y=True)
        images = torch.from_numpy(pixels).to(torch.uint8).reshape(-1, 1, 8, 8)
        spec = DataSpec(
            kind="image",
            input_shape=(1, 8, 8),
            classes=tuple("0123456789"),
            input_scaling=Scaling(divisor=16),
        )
        return RawData(spec, Samples(images, torch.from_numpy(labels).long()))
