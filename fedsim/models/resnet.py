"""Residual networks for small images (He, Zhang, Ren and Sun 2016)."""

from collections import OrderedDict
from collections.abc import Callable
from typing import Literal, Self

from pydantic import PositiveInt, model_validator
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.spec import DataSpec
from fedsim.models.source import ModelSource, image_shape

# The stages' widths, and the blocks in each stage.
_PLANS = {8: ((16, 32, 64), 1), 20: ((16, 32, 64), 3), 18: ((64, 128, 256, 512), 2)}


def _convolution(before: int, after: int, size: int, stride: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(before, after, size, stride, padding=size // 2, bias=False)
    nn.init.kaiming_normal_(layer.weight, mode="fan_out", nonlinearity="relu")
    return layer


class _Block(nn.Module):
    def __init__(self, before: int, after: int, norm: Callable[[int], nn.Module]) -> None:
        super().__init__()
        stride = after // before
        self.conv1, self.norm1 = _convolution(before, after, 3, stride), norm(after)
        self.conv2, self.norm2 = _convolution(after, after, 3), norm(after)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut = nn.Sequential(_convolution(before, after, 1, stride), norm(after))

    def forward(self, inputs: Tensor) -> Tensor:
        hidden = functional.relu(self.norm1(self.conv1(inputs)))
        return functional.relu(self.norm2(self.conv2(hidden)) + self.shortcut(inputs))


class ResNet(ModelSource):
    """ResNet-8, ResNet-20 or ResNet-18, with a 3x3 first layer and projection shortcuts."""

    depth: Literal[8, 18, 20] = 20
    """8 has 78,000 parameters, 20 has 0.27 million, and 18 has 11 million."""
    norm: Literal["batch", "group"] = "batch"
    """The normalisation after each convolution."""
    groups: PositiveInt = 1
    """Groups of channels, for group norm."""

    @model_validator(mode="after")
    def _groups_divide_channels(self) -> Self:
        narrowest = _PLANS[self.depth][0][0]
        if narrowest % self.groups:
            raise ValueError(f"groups must divide the first stage's {narrowest} channels")
        return self

    def unused_options(self) -> dict[str, str]:
        unused = {"groups": 'model.norm is "batch"'} if self.norm == "batch" else {}
        return super().unused_options() | unused

    def build(self, spec: DataSpec) -> nn.Module:
        widths, blocks = _PLANS[self.depth]
        layers: OrderedDict[str, nn.Module] = OrderedDict(
            conv=_convolution(image_shape(spec)[0], widths[0], 3),
            norm=self._norm(widths[0]),
            relu=nn.ReLU(),
        )
        for stage, width in enumerate(widths):
            inputs = [widths[max(stage - 1, 0)], *[width] * (blocks - 1)]
            layers[f"stage{stage + 1}"] = nn.Sequential(
                *(_Block(before, width, self._norm) for before in inputs)
            )
        layers.update(
            pool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
            head=nn.Linear(widths[-1], spec.outputs),
        )
        return nn.Sequential(layers)

    def _norm(self, channels: int) -> nn.Module:
        if self.norm == "batch":
            return nn.BatchNorm2d(channels)
        return nn.GroupNorm(self.groups, channels)
