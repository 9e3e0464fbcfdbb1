"""Images in a folder for each class."""

import logging
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from pydantic import PositiveInt

from fedsim.core.errors import InputError, abridge
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold
from fedsim.data.image_files import (
    BYTE,
    Decoder,
    Images,
    files_under,
    is_image_file,
    is_system_file,
)
from fedsim.data.labels import number_classes
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import survey
from fedsim.data.source import RawData, SurveyedSource, Wanted
from fedsim.data.spec import DataSpec, Scaling

logger = logging.getLogger(__name__)

_Labelled = list[tuple[Path, str]]


@dataclass(frozen=True)
class _Images:
    """A `Dataset` that decodes a file when it is asked for it."""

    decoder: Decoder
    labels: Integers

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        return self.decoder.pixels(index), self.labels[index]


class ImageFolder(SurveyedSource):
    """Images in path/train/CLASS and path/test/CLASS, or in path/CLASS."""

    path: Path
    """The folder."""
    image_size: PositiveInt | None = None
    """Scale and crop every image to this many pixels a side. Left out: the commonest size."""

    def load(self, wanted: Wanted) -> RawData:
        splits = self._splits()
        files = [pair for split in splits for pair in split]
        labels, classes = number_classes([name for _, name in files], str(self.path))
        if len(classes) < wanted.least_classes:
            raise InputError(
                f"data.path: found {len(classes)} folders of images in {self.path}, and two or "
                "more classes are needed. Lay them out as CLASS/*.jpg or train/CLASS/*.jpg."
            )
        images = self._decoder([path for path, _ in files], wanted.spec)
        found = survey(Reader(_Images(images, labels), Collation()), self.in_memory)
        low, high = (0, BYTE) if images.as_bytes else found.input_range
        white = BYTE if images.as_bytes else _full_scale(low, high)
        samples, boundary = found.store, len(splits[0])
        spec = DataSpec(
            kind="image",
            input_shape=(images.channels, *images.size[::-1]),
            classes=classes,
            pixel_range=(min(0.0, low / white), 1.0),
            deep_images=not images.as_bytes,
            input_scaling=Scaling(divisor=white),
        )
        return RawData(spec, samples[:boundary], samples[boundary:] if splits[1:] else None)

    def _splits(self) -> list[_Labelled]:
        if not self.path.is_dir():
            raise InputError(
                f"data.path: {self.path} is not a folder. Name the folder of images, unpacked."
            )
        folders = {fold(entry.name): entry for entry in _entries(self.path) if entry.is_dir()}
        if "train" not in folders or not any(e.is_dir() for e in _entries(folders["train"])):
            return [_labelled_images(self.path)]  # "train" may be a class, as in "train" and "car"
        test = next((n for n in ("test", "val", "valid", "validation") if n in folders), None)
        chosen = [folders[name] for name in ("train", test) if name is not None]
        if unused := [entry.name for entry in folders.values() if entry not in chosen]:
            logger.warning("%s: not using %s.", self.path, abridge(unused))
        splits = [_labelled_images(folder) for folder in chosen]
        for folder, split in zip(chosen, splits, strict=True):
            if not split:
                raise InputError(
                    f"data.path: {folder} has no images in class folders. Add them or remove it."
                )
        return splits

    def _decoder(self, paths: list[Path], spec: DataSpec | None) -> Decoder:
        images = Images.of(paths, self.path)
        if spec is None:
            return images.as_they_are(self.image_size)
        channels, height, width = spec.input_shape
        return images.to_match(channels, (width, height), spec.input_scaling.divisor != BYTE)


def _full_scale(low: float, high: float) -> float:
    """Of deep images. Only 8-bit ones have 255, which is how devices know them."""
    peak = max(high, -low) or 1.0
    return peak + (peak == BYTE)


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not is_system_file(entry.name))


def _labelled_images(root: Path) -> _Labelled:
    """Interleave the classes, so that the first few images cover them all."""
    by_class: list[_Labelled] = []
    strays: list[str] = []
    for folder in filter(Path.is_dir, _entries(root)):
        files = files_under(folder)
        by_class.append([(p, folder.name) for p in files if is_image_file(p)])
        strays += [str(p.relative_to(root)) for p in files if not is_image_file(p)]
    if strays:
        logger.warning("%s: skipping %s, which are not images.", root, abridge(strays))
    return [pair for turn in zip_longest(*by_class) for pair in turn if pair is not None]
