"""`data.name = "torchvision:NAME"`."""

import inspect
from pathlib import Path
from typing import Any

from fedsim.core.errors import InputError, blame_input, suggest
from fedsim.core.extras import import_extra
from fedsim.core.locations import cache_folder
from fedsim.core.options import NamedOptions
from fedsim.data.inference import raw_data, with_class_names
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import SPLIT_WORDS, survey
from fedsim.data.source import RawData, SurveyedSource, Wanted

# Labelled images of one size. None unpickles a file, unless it has its published checksum.
_KNOWN = (
    *("CIFAR10", "CIFAR100", "EMNIST", "FashionMNIST", "KMNIST"),
    *("MNIST", "STL10", "SVHN", "USPS"),
)


class TorchvisionData(SurveyedSource, NamedOptions):
    """One of torchvision's: CIFAR10, CIFAR100, EMNIST, FashionMNIST, KMNIST, MNIST, STL10, SVHN or
    USPS."""

    path: Path | None = None
    """torchvision's `root`, with the files in it. Left out: they are downloaded into the cache."""
    subset: str | None = None
    """EMNIST's "byclass" (the default), "bymerge", "balanced", "letters", "digits" or "mnist"."""

    def unused_options(self) -> dict[str, str]:
        return {} if self.identifier.upper() == "EMNIST" else {"subset": "it is EMNIST's"}

    def load(self, wanted: Wanted) -> RawData:
        name = next((n for n in _KNOWN if n.upper() == self.identifier.upper()), None)
        if name is None:
            hint = suggest(self.identifier, _KNOWN)
            raise InputError(
                f"data.name: '{self.identifier}' is not taken by name. {hint} Return any other "
                'Dataset from a "file.py:function".'
            )
        kind = getattr(import_extra("torchvision.datasets", "data.name"), name)
        root = self.path or cache_folder("torchvision")
        remedy = "Check your connection, or set data.path to a copy."
        if self.path is not None:
            remedy = "Put the published files there, as torchvision lays them out."
        with blame_input(f"data.name: {name} could not be read from {root}", remedy):
            parts = {split: self._open(kind, root, split) for split in ("train", "test")}
        surveys = {
            split: survey(Reader(part, Collation(), SPLIT_WORDS[split]), self.in_memory)
            for split, part in parts.items()
        }
        return with_class_names(raw_data(surveys), getattr(parts["train"], "classes", None))

    def _open(self, kind: Any, root: Path, split: str) -> Any:
        by_name = "split" in inspect.signature(kind).parameters
        options: dict[str, Any] = {"split": split} if by_name else {"train": split == "train"}
        if kind.__name__ == "EMNIST":
            options = {"split": self.subset or "byclass", "train": split == "train"}
        return kind(str(root), download=self.path is None, **options)
