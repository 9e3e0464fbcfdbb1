"""The `[model]` section: what every kind of model has in common."""

from abc import abstractmethod
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, get_args

from pydantic import field_validator
from torch import Tensor, nn

from fedsim.core import user_code
from fedsim.core.errors import InputError, suggest
from fedsim.core.options import FunctionOptions, Options
from fedsim.data.samples import Samples
from fedsim.data.spec import DataSpec, Kind
from fedsim.training.tasks import Task

LOSSES = ("cross-entropy", "mse", "half-mse")


@dataclass(frozen=True)
class Trained:
    """A run's final module, with samples as it sees them. All is on the CPU."""

    module: nn.Module
    task: Task
    spec: DataSpec
    train: Samples
    held_out: Samples
    """The test samples; without any, the training samples."""
    title: str


class ModelSource(Options):
    loss: str | None = None
    """One of "cross-entropy", "mse", "half-mse", or a "file.py:function" that takes
    (outputs, targets) and returns the batch mean. Left out: cross-entropy for classes and mse for
    regression."""

    kinds: ClassVar[tuple[str, ...]] = ("image", "table", "tensor")
    """The kinds of data that it takes."""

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

    def build_for(self, spec: DataSpec, train: Samples) -> nn.Module:
        """The start of a run. `train` is unscaled, and only an explicit construction reads it."""
        return self.build(spec)

    def restore(self, spec: DataSpec, state: dict[str, Tensor]) -> nn.Module:
        """A module that `state` can be loaded into."""
        return self.build(spec)

    def task(self, usual: Task | None, spec: DataSpec) -> Task | None:
        """What the module is trained on. `usual` is None for data without targets."""
        return usual

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        """Draw this model's own pictures into `folder`, and return figures for the summary."""
        return {}


class ModelFunction(ModelSource, FunctionOptions):
    """Your function or class, which takes any further keys of the section as its arguments.

    It returns an `nn.Module` whose weights are the start. A float64 module trains in float64.
    """

    kinds = get_args(Kind)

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
