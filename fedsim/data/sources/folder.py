"""Images in a folder for each class."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import PositiveInt

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.core.randomness import Integers
from fedsim.core.storage.text_files import fold
from fedsim.data.images import ImageFile, Size
from fedsim.data.labels import number_classes
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.survey import survey
from fedsim.data.source import RawData, SurveyedSource, Wanted
from fedsim.data.spec import DataSpec, Scaling

logger = logging.getLogger(__name__)

_SUFFIXES = {
    ".bmp",
    ".gif",
    ".jfif",
    ".jpeg",
    ".jpg",
    ".pgm",
    ".png",
    ".ppm",
    ".tif",
    ".tiff",
    ".webp",
}
_SYSTEM_FILES = {"__macosx", "thumbs.db", "desktop.ini"}
_MAX_DEFAULT_SIDE = 256
_BYTE = 255
_LEAST_BYTES_A_PIXEL = 64
_MIN_CONTRAST = 1 / 8  # of the full range, which leaves 32 grey levels in a byte

_Labelled = list[tuple[Path, str]]


@dataclass(frozen=True)
class _Images:
    """A `Dataset` that decodes a file when it is asked for it."""

    files: list[ImageFile]
    labels: Integers
    channels: int
    size: Size
    as_bytes: bool

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[NDArray[Any], int]:
        image = self.files[index]
        pixels = (image.as_bytes if self.as_bytes else image.as_floats)(self.channels, self.size)
        return np.broadcast_to(pixels, (self.channels, *pixels.shape[1:])), self.labels[index]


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
        images = self.decoded([ImageFile.of(path) for path, _ in files], labels, wanted.spec)
        found = survey(Reader(images, Collation()), self.in_memory)
        low, high = (0, _BYTE) if images.as_bytes else found.input_range
        white = _BYTE if images.as_bytes else _full_scale(low, high)
        samples, boundary = found.store, len(splits[0])
        spec = DataSpec(
            kind="image",
            input_shape=(images.channels, *images.size[::-1]),
            classes=classes,
            pixel_range=(min(0.0, low / white), 1.0),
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

    def _format(self, images: list[ImageFile]) -> tuple[int, Size]:
        sizes = Counter(image.size for image in images)
        size = (self.image_size,) * 2 if self.image_size else sizes.most_common(1)[0][0]
        if self.image_size is None and max(size) > _MAX_DEFAULT_SIDE:
            raise InputError(
                f"data.path: the images are {size[0]}x{size[1]} pixels, which is slow to train "
                "on. Choose a size with data.image_size, for example 64."
            )
        if self.image_size is None and len(sizes) > 1:
            logger.warning("%s: images differ in size; fitting all to %dx%d.", self.path, *size)
        return 1 if all(image.is_grey for image in images) else 3, size

    def decoded(self, images: list[ImageFile], labels: Integers, spec: DataSpec | None) -> _Images:
        channels, size = self._format(images) if spec is None else _format_of(spec)
        require_memory(
            _LEAST_BYTES_A_PIXEL * math.prod(size), "data.image_size: one batch", "Lower it."
        )
        if paged := [image.path.name for image in images if image.has_more_frames]:
            logger.warning("%s: using only the first frame of %s.", self.path, abridge(paged))
        return _Images(images, labels, channels, size, self._takes_bytes(images, spec))

    def _takes_bytes(self, images: list[ImageFile], spec: DataSpec | None) -> bool:
        """Deep images keep their values, unless their top 8 bits show them well or have to do."""
        deep = [image for image in images if image.is_deep]
        shallow = next((image.path for image in images if not image.is_deep), None)
        if spec is not None and spec.input_scaling.divisor != _BYTE:
            if shallow:
                raise InputError(
                    f"data.path: {shallow} has 8 bits a channel, and the federation takes deeper "
                    "images in their own units. Save it as those are."
                )
            return False
        if not deep:
            return True
        ranges = np.array([(values.min(), values.max()) for values in map(ImageFile.values, deep)])
        is_float = np.array([image.is_float for image in deep])
        low, high = (ranges / np.where(is_float, 1, 65535)[:, None]).T
        fits = low.min() >= 0 and high.max() <= 1
        if spec is None and shallow is None:
            if is_float.any() and not is_float.all():
                logger.warning("%s: mixing float and integer pixels as they are.", self.path)
            if is_float.any() or not fits or np.median(high - low) < _MIN_CONTRAST:
                return False
        elif not fits or high.max() < _MIN_CONTRAST:
            others = f"{shallow} has" if shallow else "the federation's images have"
            raise InputError(
                f"data.path: {others} 8 bits a channel, and deeper ones such as {deep[0].path} "
                f"range from {ranges.min():g} to {ranges.max():g}, so they have no common scale. "
                "Save all at one depth."
            )
        logger.warning("%s: reducing %s deep images to 8 bits.", self.path, f"{len(deep):,}")
        return True


def _format_of(spec: DataSpec) -> tuple[int, Size]:
    channels, height, width = spec.input_shape
    return channels, (width, height)


def _full_scale(low: float, high: float) -> float:
    """Of deep images. Only 8-bit ones have 255, which is how devices know them."""
    peak = max(high, -low) or 1.0
    return peak + (peak == _BYTE)


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _is_system_file(entry.name))


def _is_system_file(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FILES


def files_under(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [p for p in found if not any(map(_is_system_file, p.relative_to(folder).parts))]


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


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
