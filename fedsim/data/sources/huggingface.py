"""`data.name = "hf:NAME"`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from PIL import ImageOps
from pydantic import PositiveInt

from fedsim.core.errors import InputError, abridge, blame_input, suggest
from fedsim.core.extras import import_extra
from fedsim.core.options import NamedOptions
from fedsim.core.randomness import Integers
from fedsim.data.inference import TaskName, raw_data, with_class_names
from fedsim.data.labels import number_classes, numbered_clients
from fedsim.data.lazy.collation import TARGET_KEYS, Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import SPLIT_WORDS, mention_padding, survey
from fedsim.data.source import RawData, SurveyedSource, Wanted
from fedsim.data.sources.text import TextSource, TextSplit

logger = logging.getLogger(__name__)

_SPLITS = {"train": ("train",), "test": ("test",), "validation": ("validation", "valid", "val")}
_TARGETS = (*TARGET_KEYS, "y")
_INPUTS = ("text", "image", "img", "x", "input_ids")
_SAMPLED_IMAGES = 64


@dataclass(frozen=True)
class _Pairs:
    """A `Dataset` of one column's cells with their targets."""

    rows: Any
    column: str
    targets: Any
    mode: str | None
    size: int | None

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        value = self.rows[index][self.column]
        if self.mode is not None:
            value = value.convert(self.mode)
            value = ImageOps.fit(value, (self.size, self.size)) if self.size else value
        return value, self.targets[index]


class HuggingFaceData(TextSource, SurveyedSource, NamedOptions):
    """One of Hugging Face's `datasets`: a column of images, texts or numbers, and a target.

    Any column can give the clients, with `partition.kind = "column"`.
    """

    path: Path | None = None
    """A local copy, in place of the hub's: Parquet, CSV or JSON Lines, or from `save_to_disk`."""
    subset: str | None = None
    """The configuration's name, where the data set has several."""
    input: str | None = None
    """The inputs' column. Left out: the only other one; or else that of the images, or "text"."""
    target: str | None = None
    """The targets' column. Left out: "labels", "label", "target" or "y", or the only classes."""
    task: TaskName | None = None
    """Left out: classification, unless the targets are floats."""
    image_size: PositiveInt | None = None
    """Scale and crop every image to this many pixels a side."""

    defaults: ClassVar[dict[str, dict[str, Any]]] = {}

    def load(self, wanted: Wanted) -> RawData:
        splits = self._open()
        train = splits["train"]
        column, target = self._columns(train.features, wanted)
        splits = splits if target is None else _labelled(splits, target)
        groups = None if wanted.column is None else numbered_clients(train[wanted.column][:])
        logger.warning("data: the inputs are '%s', and the targets '%s'.", column, target or column)
        if _is_text(train.features[column]):
            texts = [_texts(splits.get(split), column, target) for split in _SPLITS]
            return self.of_texts([replace(texts[0], groups=groups), *texts[1:]], wanted)
        assert target is not None
        targets, names = self._targets(splits, target)
        mode = self._image_mode(train, column, wanted)
        surveys, collation = {}, Collation()
        for split, rows in splits.items():
            pairs = _Pairs(
                rows.select_columns(column), column, targets[split], mode, self.image_size
            )
            surveys[split] = survey(Reader(pairs, collation, SPLIT_WORDS[split]), self.in_memory)
            if mode is not None and surveys[split].ragged:
                raise InputError("data.image_size: the images differ in size. Set it, as to 64.")
        mention_padding(surveys["train"], collation)
        return replace(with_class_names(raw_data(surveys, self.task), names), groups=groups)

    def _open(self) -> dict[str, Any]:
        path = self.path or (Path(self.identifier) if Path(self.identifier).is_absolute() else None)
        if path is not None and not path.exists():
            raise InputError(f"data.path: there is no {path}. Check the path.")
        remedy = (
            "Check the files." if path else "Check the name and your connection, or set data.path."
        )
        with (
            _datasets() as library,
            blame_input(f"data.name: cannot load {path or self.identifier}", remedy),
        ):
            if path is None:
                found = library.load_dataset(self.identifier, self.subset)
            elif path.is_file():
                kind = library.packaged_modules._EXTENSION_TO_MODULE[path.suffix.lower()][0]
                found = library.load_dataset(kind, data_files=str(path))
            elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
                found = library.load_from_disk(str(path))
            else:
                found = library.load_dataset(str(path), self.subset)
        found = dict(found) if isinstance(found, dict) else {"train": found}
        chosen = {s: next((n for n in names if n in found), None) for s, names in _SPLITS.items()}
        if chosen["train"] is None:
            raise InputError(f"data.name: it has the splits {abridge(found)}, and needs 'train'.")
        if unused := [name for name in found if name not in chosen.values()]:
            logger.warning("data.name: not using the split %s.", abridge(map(repr, unused)))
        return {split: found[name].with_format(None) for split, name in chosen.items() if name}

    def _columns(self, features: dict[str, Any], wanted: Wanted) -> tuple[str, str | None]:
        given = {
            "data.input": self.input,
            "data.target": self.target,
            "partition.column": wanted.column,
        }
        for key, name in given.items():
            if name is not None and name not in features:
                raise InputError(f"{key}: there is no column '{name}'. {suggest(name, features)}")
        free = [name for name in features if name not in given.values()]

        def of_kind(kind: str) -> list[str]:
            return [name for name in free if type(features[name]).__name__ == kind]

        def only(key: str, *candidates: list[str]) -> str:
            if (found := next((own[0] for own in candidates if len(own) == 1), None)) is None:
                raise InputError(
                    f"{key}: say which column it is. Choose from: {abridge(free, 20)}."
                )
            free.remove(found)
            return found

        named = [name for name in free if name in _TARGETS]
        target = self.target
        if target is None and (named or not wanted.predicts_next):
            target = only("data.target", named, of_kind("ClassLabel"))
        usual = [name for name in free if name in _INPUTS]
        column = self.input or only("data.input", free, of_kind("Image"), usual)
        if target is None and not _is_text(features[column]):
            raise InputError(
                f"data.input: a language model takes texts, and '{column}' holds none."
            )
        return column, target

    def _targets(self, splits: dict[str, Any], target: str) -> tuple[dict[str, Any], Any]:
        """By split, and the classes' names if they have any."""
        values = {split: rows[target][:] for split, rows in splits.items()}
        feature = splits["train"].features[target]
        if not _is_text(feature):
            return values, getattr(getattr(feature, "feature", feature), "names", None)
        numbers, names = number_classes([v for own in values.values() for v in own], "data.target")
        ends: Integers = np.cumsum([len(own) for own in values.values()])
        return dict(zip(values, np.split(numbers, ends[:-1]), strict=True)), names

    def _image_mode(self, train: Any, column: str, wanted: Wanted) -> str | None:
        if type(train.features[column]).__name__ != "Image":
            if self.image_size:
                logger.warning("data.image_size has no effect: '%s' holds no images.", column)
            return None
        if wanted.spec is not None:
            return "L" if wanted.spec.input_shape[:1] == (1,) else "RGB"
        rows = np.linspace(0, len(train) - 1, _SAMPLED_IMAGES).astype(int).tolist()
        reader = Reader(train, Collation())
        modes = {reader.sample(row)[column].mode for row in rows}
        if deep := [mode for mode in modes if mode.startswith(("I", "F"))]:
            raise InputError(
                f"data.input: the images have more than 8 bits ({deep[0]}). Save them in folders "
                'for data.name = "folder", which keeps their depth.'
            )
        return "L" if modes <= {"1", "L", "LA"} else "RGB"


def _labelled(splits: dict[str, Any], target: str) -> dict[str, Any]:
    """Without a held-out split whose labels are hidden, as those of GLUE's tests are."""
    kept = {}
    for split, rows in splits.items():
        blanks = (None, -1) if hasattr(rows.features.get(target), "names") else (None,)
        values = rows[target][:] if target in rows.features else [None]
        if not (missing := sum(value in blanks for value in values)):
            kept[split] = rows
        elif missing == len(values) and split != "train":
            logger.warning("data.name: not using the split '%s', which has no labels.", split)
        else:
            raise InputError(
                f"data.target: {missing:,} rows of the split '{split}' have no '{target}'. Save a "
                "copy without them, and name it in data.path."
            )
    return kept


def _is_text(feature: Any) -> bool:
    return getattr(feature, "dtype", None) in ("string", "large_string")


def _texts(rows: Any, column: str, target: str | None) -> TextSplit:
    if rows is None:
        return TextSplit((), ())
    texts = tuple(text or "" for text in rows[column][:])
    if target is None:
        return TextSplit(texts, ("",) * len(texts))
    labels, names = rows[target][:], getattr(rows.features[target], "names", None)
    return TextSplit(texts, tuple(names[label] if names else str(label) for label in labels))


@contextmanager
def _datasets() -> Iterator[Any]:
    """The library, which would otherwise report each load to its makers."""
    library = import_extra("datasets", "data.name")
    counts, library.config.HF_UPDATE_DOWNLOAD_COUNTS = (
        library.config.HF_UPDATE_DOWNLOAD_COUNTS,
        False,
    )
    try:
        yield library
    finally:
        library.config.HF_UPDATE_DOWNLOAD_COUNTS = counts
