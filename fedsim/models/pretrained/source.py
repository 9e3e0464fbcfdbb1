"""What the sources of pretrained models have in common."""

from abc import abstractmethod

from pydantic import PositiveInt
from torch import Tensor, nn

from fedsim.core.options import NamedOptions
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.models.source import Built, ModelSource


class PretrainedSource(ModelSource, NamedOptions):
    image_size: PositiveInt | None = None
    """The side to which images are resized. Left out: the model's own."""

    kinds = ("image", "tensor", "table", "tokens", "structured")

    @abstractmethod
    def load(self, spec: DataSpec) -> Built: ...

    @property
    def saves_frozen(self) -> bool:
        return False

    def make(self, spec: DataSpec, start: SampleStore | dict[str, Tensor]) -> Built:
        built = self.load(spec)
        built.module.train()
        return built

    def build(self, spec: DataSpec) -> nn.Module:
        return self.load(spec).module
