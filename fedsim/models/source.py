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
from fedsim.data.samples import Samples, SampleStore
from fedsim.data.spec import DataSpec, Kind
from fedsim.data.tokenizer import Tokenizer
from fedsim.models.adaptation import Lora, with_frozen, with_lora
from fedsim.models.pretrained.heads import classifier_layers, require_same_order
from fedsim.models.pretrained.images import ImagePreprocessing
from fedsim.models.saved_adapter import saving_adapter
from fedsim.training.tasks import Task

LOSSES = ("cross-entropy", "mse", "half-mse")
METRICS = ("auc", "f1")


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


@dataclass(frozen=True)
class Built:
    module: nn.Module
    origin: str | None = None
    """Where its weights came from, if fedsim loaded them and so is their only user."""
    new_parts: tuple[str, ...] = ()
    """The head, and any other layers that have no pretrained weights."""
    preprocessing: ImagePreprocessing | None = None
    description: str | None = None
    """What a checkpoint was loaded as, where the data decides that."""


class ModelSource(Options):
    loss: str | None = None
    """One of "cross-entropy", "mse", "half-mse", or a "file.py:function" that takes
    (outputs, targets) and returns the batch mean. Left out: cross-entropy for classes and mse for
    regression."""
    metrics: str | list[str] | None = None
    """Further metrics of the held-out samples: a list of "auc" and "f1", or a "file.py:function"
    that takes a whole split's (outputs, targets) and returns a number or a dict of numbers."""
    start_from: Path | None = None
    """The folder of an earlier run of this model. Training begins from its final weights, and the
    data gets its classes, vocabulary and scaling."""
    freeze: list[str] | None = None
    """Patterns for the names of parameters that are not trained, such as "layer1.*". One that
    starts with "!" takes names out again."""
    lora: Lora | None = None
    """Train low-rank adapters on the frozen model, through peft: `rank` (8), `alpha` (8),
    `dropout` (0), and the names of the `layers` to adapt."""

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

    @field_validator("metrics")
    @classmethod
    def _known_metrics(cls, given: str | list[str] | None) -> str | list[str] | None:
        names = (
            [] if user_code.is_reference(given) else [given] if isinstance(given, str) else given
        )
        for name in names or []:
            if name not in METRICS:
                hint = suggest(name, [*METRICS, "a file.py:function, not in a list"])
                raise ValueError(f"there is no metric '{name}'. {hint}")
        return given

    def unused_options(self) -> dict[str, str]:
        unused = {"freeze": "LoRA freezes all but its adapters"} if self.lora else {}
        return super().unused_options() | unused

    @property
    def saves_frozen(self) -> bool:
        """Whether the run folder holds the frozen weights, and not only their checksum."""
        return True

    def tokenizer(self) -> Tokenizer | None:
        """The model's own, for texts."""
        return None

    def classes(self) -> tuple[str, ...]:
        """The names of its outputs, if it comes with a trained head."""
        return ()

    def make(self, spec: DataSpec, start: SampleStore | dict[str, Tensor]) -> Built:
        """From the training samples, or to load a stored `state_dict` into."""
        if isinstance(start, dict):
            module = self.restore(spec, start)
            return Built(module, new_parts=classifier_layers(module, start))
        module = self.build_for(spec, start)
        require_same_order(module, spec)
        return Built(module, new_parts=classifier_layers(module, None))

    def adapt(self, built: Built, module: nn.Module) -> nn.Module:
        """Apply `freeze` or `lora` to `module`, which is that of `built` or a copy of it."""
        if self.lora is not None:
            return with_lora(self.lora, built.new_parts, module)
        return with_frozen(self.freeze or [], module)

    def save_adapter(self, module: nn.Module, folder: Path) -> None:
        with saving_adapter(module, folder):
            pass

    @abstractmethod
    def build(self, spec: DataSpec) -> nn.Module:
        """A new module for this data. The global generators are seeded for it."""

    def build_for(self, spec: DataSpec, train: SampleStore) -> nn.Module:
        """The start of a run. `train` is unscaled, and only an explicit construction reads it."""
        return self.build(spec)

    def restore(self, spec: DataSpec, state: dict[str, Tensor]) -> nn.Module:
        """A module that `state` can be loaded into."""
        return self.build(spec)

    def training_task(self, usual: Task | None, spec: DataSpec) -> Task | None:
        """What the module is trained on. `usual` is None for data without targets."""
        return usual

    def inspect(self, trained: Trained, folder: Path) -> dict[str, Any]:
        """Draw this model's own pictures into `folder`, and return figures for the summary."""
        return {}


class ModelFunction(ModelSource, FunctionOptions):
    """Your function or class, which takes any further keys of the section as its arguments.

    It returns an `nn.Module` with the initial weights. A float64 module trains in float64.
    """

    save_frozen: bool | None = None
    """Whether the run folder holds the frozen weights, and not only their checksum. Left out: it
    does, unless `freeze` or `lora` is set."""

    kinds = get_args(Kind)
    yielding_options = frozenset({"freeze", "lora", "metrics", "save_frozen", "start_from"})

    @property
    def saves_frozen(self) -> bool:
        return not (self.freeze or self.lora) if self.save_frozen is None else self.save_frozen

    def build(self, spec: DataSpec) -> nn.Module:
        module = self.call("model")
        if not isinstance(module, nn.Module):
            raise InputError(
                f"model.name: the function returned a {type(module).__name__}. "
                "Return a torch.nn.Module."
            )
        return module


def require_channels_first(spec: DataSpec) -> None:
    """The axes are not moved here, since a user's own model may expect them as they are."""
    if spec.has_channels_last:
        raise InputError(
            f"model.name: a sample has the shape {list(spec.input_shape)}, with its channels last, "
            "and this model takes them first. Move them, as with numpy.moveaxis(images, -1, 1), or "
            'save the arrays for data.name = "npz", which does so.'
        )


def image_shape(spec: DataSpec) -> tuple[int, int, int]:
    if len(spec.input_shape) != 3:
        raise InputError(
            "model.name: this model takes images (channels x height x width), and a sample here "
            f'has the shape {list(spec.input_shape)}. Use "mlp" or "linear", or give the samples '
            "their three axes, for arrays and LEAF's files in data.shape."
        )
    require_channels_first(spec)
    channels, height, width = spec.input_shape
    return channels, height, width
