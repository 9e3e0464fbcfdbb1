"""The `[data]` section: what every source of data has in common."""

from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

from fedsim.core.options import Options
from fedsim.data.augmentation import Augment
from fedsim.data.labels import Groups
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.vocabulary import Texts


def _known_encoding(name: str) -> str:
    try:
        "".encode(name)
    except (LookupError, ValueError):
        raise ValueError(
            'give the name of an encoding, such as "utf-8", "cp1252", "cp1251" or "shift_jis"'
        ) from None
    return name


Encoding = Annotated[str, AfterValidator(_known_encoding)]


class AnalyticObjective(NamedTuple):
    function: Callable[[Tensor, Tensor], Tensor]
    """Each sample's loss, from the points and the samples' coefficients."""
    minimum: float


@dataclass(frozen=True)
class RawData:
    """Data as it was read: not yet held out or scaled."""

    spec: DataSpec
    train: SampleStore
    test: SampleStore | None = None
    groups: Groups | None = None
    """Of the training samples, by the partition's column."""
    objective: AnalyticObjective | None = None
    """A loss that comes with the data, in place of classification or regression."""
    texts: Texts | None = None
    """If given, a sample's input is the number of one of these, until the vocabulary is known."""
    validation: SampleStore | None = None


@dataclass(frozen=True)
class Tokenizer:
    """A pretrained model's own."""

    encode: Callable[[str, int], list[int]]
    """A text's ids, at most so many."""
    padding: int
    longest: int
    predicts_next: bool


@dataclass(frozen=True)
class Wanted:
    """What the rest of the scenario asks of the data."""

    seed: int = 0
    column: str | None = None
    """The column that names each sample's client, and so is no feature."""
    clients: int | None = None
    spec: DataSpec | None = None
    """On a device, the specification that the data must be read to. Any classes may be missing."""
    begun_with: DataSpec | None = None
    """That of a stored run, whose vocabulary and kind of targets stay."""
    tokenizer: Tokenizer | None = None
    is_private: bool = False
    """Whether the specification must be fitted without a look at the clients' samples."""
    is_one_site: bool = False
    """Whether it is being summarised for a federation, and so may have a single class."""

    @property
    def least_classes(self) -> int:
        return 1 if self.spec is not None or self.is_one_site else 2

    @property
    def predicts_next(self) -> bool:
        return self.tokenizer is not None and self.tokenizer.predicts_next


class DataSource(Options):
    train_size: PositiveInt | None = None
    """Train on only the first so many samples."""
    test_size: PositiveInt | None = None
    """Evaluate on at most so many of the test samples, drawn at random."""
    test_fraction: float = Field(0.2, ge=0, lt=1)
    """The share held out for testing, where the data has no test set of its own."""
    validation_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of the training samples held out for validation."""
    standardize: bool = True
    """Scale inputs and regression targets to zero mean and unit variance."""
    augment: Augment | None = None
    """Random changes to each training batch: a list of "crop", "flip", "vertical-flip", "cutout"
    and "torchvision:TRANSFORM", each also as a table with its `name` and options; or a
    "file.py:function" from a batch of inputs to a batch."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    """Other sections' defaults that are different for this data."""

    @abstractmethod
    def load(self, wanted: Wanted) -> RawData: ...


class SurveyedSource(DataSource):
    """A source whose samples may stay where they are until a batch needs them."""

    in_memory: bool | None = None
    """Whether to read the samples once and keep them. Left out: if they hold at most 200 million
    numbers, and no random transform changes them."""
