"""The `[model]` section: what every kind of model has in common."""

from abc import abstractmethod
from typing import ClassVar

from pydantic import field_validator
from torch import nn

from fedsim import user_code
from fedsim.data.spec import DataSpec
from fedsim.errors import InputError, suggest
from fedsim.options import FunctionOptions, Options

LOSSES = ("cross-entropy", "mse", "half-mse")


class ModelSource(Options):
    loss: str | None = None
    """One of "cross-entropy", "mse", "half-mse", or a "file.py:function" that takes
    (outputs, targets) and returns the batch mean. Left out: cross-entropy for classes and mse for
    regression."""

    is_point: ClassVar[bool] = False

    @field_validator("loss")
    @classmethod
    def _known_loss(cls, loss: str | None) -> str | None:
        if (
            loss is None
            or loss in LOSSES
            or user_code.is_reference(loss)
            or user_code.is_live(loss)
        ):
            return loss
        raise ValueError(f"there is no loss '{loss}'. {suggest(loss, LOSSES)}")

    @abstractmethod
    def build(self, spec: DataSpec) -> nn.Module:
        """A new module for this data. The global generators are seeded for it."""


class ModelFunction(ModelSource, FunctionOptions):
    """Your function or class, which takes any further keys of the section as its arguments.

    It returns an `nn.Module` whose weights are the start. A float64 module trains in float64.
    """

    def build(self, spec: DataSpec) -> nn.Module:
        module = self.call("model")
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.name: the function returned a {type(module).__name__}. "
                "Return a torch.nn.Module."
            )
        return module


def image_shape(spec: DataSpec) -> tuple[int, int, int]:
    if len(spec.input_shape) != 3:
        raise InputError(
            "model.name: this model takes images (channels x height x width), and a sample here "
            f'has the shape {list(spec.input_shape)}. Use "mlp" or "linear".'
        )
    channels, height, width = spec.input_shape
    return channels, height, width
