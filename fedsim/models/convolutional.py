"""Small convolutional networks."""

from collections.abc import Sequence

from torch import nn

from fedsim.data.spec import DataSpec
from fedsim.models.dense import dense_layers
from fedsim.models.source import ModelSource, image_shape

_MIN_UNPADDED_SIDE = 16


def _network(spec: DataSpec, filters: Sequence[int], hidden: Sequence[int]) -> nn.Module:
    """5x5 convolutions, each with ReLU and 2x2 max-pooling, then dense layers."""
    channels, height, width = image_shape(spec)
    padded = min(height, width) < _MIN_UNPADDED_SIDE
    layers: list[nn.Module] = []
    for count in filters:
        layers += [
            nn.Conv2d(channels, count, 5, padding=2 if padded else 0),
            nn.ReLU(),
            nn.MaxPool2d(2, ceil_mode=padded),
        ]
        channels = count
        height, width = ((side + 1) // 2 if padded else (side - 4) // 2 for side in (height, width))
    return nn.Sequential(*layers, *dense_layers([channels * height * width, *hidden, spec.outputs]))


class LeNet(ModelSource):
    """LeNet-5 with ReLU and max-pooling: 6 and 16 filters of 5x5, then dense 120 and 84."""

    def build(self, spec: DataSpec) -> nn.Module:
        return _network(spec, (6, 16), (120, 84))


class Cnn(ModelSource):
    """32 and 64 filters of 5x5, each with ReLU and max-pooling, then dense 512."""

    def build(self, spec: DataSpec) -> nn.Module:
        return _network(spec, (32, 64), (512,))
