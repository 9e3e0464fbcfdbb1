"""The `[data]` section: what every source of data has in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import AfterValidator, Field, PositiveInt
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.core.randomness import Integers
from fedsim.data.augmentation import Augment
from fedsim.data.labels import Groups, numbered_clients
from fedsim.data.samples import SampleStore
from fedsim.data.spec import DataSpec
from fedsim.data.tokenizer import LanguageTask, Tokenizer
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
    held_owners: dict[str, Integers] = field(default_factory=dict)
    """Where "test" or "validation" name their samples' clients: each one's group, or else -1."""
    further: dict[str, SampleStore] = field(default_factory=dict)
    """Named test sets, and the server's own samples."""

    def with_clients(self, names: Mapping[str, Sequence[Any]]) -> "RawData":
        """`names` has each sample's client, for "train" and for any other split that knows them."""
        groups = numbered_clients(names["train"])
        owners = {s: groups.find(own) for s, own in names.items() if s != "train" and len(own)}
        return replace(self, groups=groups, held_owners=owners)


@dataclass(frozen=True)
class Wanted:
    """What the rest of the scenario asks of the data."""

    seed: int = 0
    column: str | None = None
    """The column that names each sample's client, and so is no feature."""
    clients: int | None = None
    spec: DataSpec | None = None
    """A fitted specification, which is only applied: a stored run's, or on a device the
    federation's. The data may lack some of its classes."""
    tokenizer: Tokenizer | None = None
    model_classes: tuple[str, ...] = ()
    """The names of a trained head's outputs, which the data's classes are to be numbered by."""
    is_private: bool = False
    """Whether the specification must be fitted without a look at the clients' samples."""
    is_one_site: bool = False
    """Whether it is being summarised for a federation, and so may have a single class."""
    has_own_loss: bool = False
    """Whether the scenario names a loss, which then says what targets of floats mean."""

    @property
    def least_classes(self) -> int:
        return 1 if self.spec is not None or self.is_one_site else 2

    @property
    def language_task(self) -> LanguageTask | None:
        """What the model learns from texts, unless that is their labels."""
        is_open = self.spec is None or self.spec.next_token
        return self.tokenizer.task if self.tokenizer is not None and is_open else None

    def has_answers(self, names_target: bool) -> bool:
        """Whether the targets are texts for a language model to write."""
        if names_target and self.language_task == "masked-tokens":
            raise InputError(
                "data.target: a masked language model learns from the texts alone. Leave out "
                "data.target, or to learn it, model.task."
            )
        return self.language_task == "answer" or (names_target and self.language_task is not None)

    @property
    def advice_without_labels(self) -> str:
        if self.tokenizer is None or self.language_task is not None:
            return ""
        return ' To learn from texts without labels, set model.task = "language-model".'


class DataSource(Options):
    train_size: PositiveInt | None = None
    """Train on only the first so many samples."""
    test_size: PositiveInt | None = None
    """Evaluate on at most so many of the test samples, drawn at random."""
    test_fraction: float = Field(0.2, ge=0, lt=1)
    """The share held out for testing, where the data has no test set of its own."""
    validation_fraction: float = Field(0.0, ge=0, lt=1)
    """The share of the training samples held out for validation."""
    server_fraction: float | None = Field(None, ge=0, lt=1)
    """The share of the remaining training samples that go to the server and to no client, for a
    strategy that evaluates or trains there."""
    standardize: bool = True
    """Scale inputs and regression targets to zero mean and unit variance."""
    augment: Augment | None = None
    """Random changes to each training batch: a list of "crop", "flip", "vertical-flip", "cutout"
    and "torchvision:TRANSFORM", each also as a table with its `name` and options; or a
    "file.py:function" from a batch of inputs to a batch."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {}
    """Other sections' defaults that are different for this data."""

    @property
    def leaves_task_open(self) -> bool:
        """Whether the source has the option `task`, and the user left it out."""
        return "task" in type(self).model_fields and dict(self)["task"] is None

    @abstractmethod
    def load(self, wanted: Wanted) -> RawData: ...


class SurveyedSource(DataSource):
    """A source whose samples may stay where they are until a batch needs them."""

    in_memory: bool | None = None
    """Whether to read the samples once and keep them. Left out: if they hold at most 200 million
    numbers, and no random transform changes them."""
