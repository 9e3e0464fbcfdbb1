"""Linear models and multilayer perceptrons."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Literal

from pydantic import PositiveInt
from torch import nn

from fedsim.data.spec import DataSpec
from fedsim.models.source import ModelSource

_ACTIVATIONS = {"relu": nn.ReLU, "tanh": nn.Tanh, "sigmoid": nn.Sigmoid}


def dense_layers(widths: Sequence[int], activation: str = "relu") -> list[nn.Module]:
    layers: list[nn.Module] = [nn.Flatten()]
    for before, after in pairwise(widths):
        layers += [nn.Linear(before, after), _ACTIVATIONS[activation]()]
    return layers[:-1]


class Linear(ModelSource):
    """One dense layer: logistic or linear regression."""

    bias: bool = True
    """Whether there is an intercept."""

    def build(self, spec: DataSpec) -> nn.Module:
        layer = nn.Linear(math.prod(spec.input_shape), spec.outputs, self.bias)
        return nn.Sequential(nn.Flatten(), layer)


class Mlp(ModelSource):
    """A multilayer perceptron."""

    hidden: list[PositiveInt] = [64]
    """The widths of the hidden layers."""
    activation: Literal["relu", "tanh", "sigmoid"] = "relu"
    """What follows each hidden layer."""

    def unused_options(self) -> dict[str, str]:
        unused = {} if self.hidden else {"activation": "model.hidden lists no layer"}
        return super().unused_options() | unused

    def build(self, spec: DataSpec) -> nn.Module:
        widths = [math.prod(spec.input_shape), *self.hidden, spec.outputs]
        return nn.Sequential(*dense_layers(widths, self.activation))
