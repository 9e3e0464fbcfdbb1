"""A set of image files, decoded to one size and one depth."""

import logging
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from fedsim.core.errors import InputError, abridge
from fedsim.core.limits import require_memory
from fedsim.data.images import ImageFile, Size

logger = logging.getLogger(__name__)

BYTE = 255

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
_LEAST_BYTES_A_PIXEL = 64
_MIN_CONTRAST = 1 / 8  # of the full range, which leaves 32 grey levels in a byte


@dataclass(frozen=True)
class Decoder:
    files: list[ImageFile]
    channels: int
    size: Size
    as_bytes: bool

    def __post_init__(self) -> None:
        needed = _LEAST_BYTES_A_PIXEL * math.prod(self.size)
        require_memory(needed, "data.image_size: one batch", "Lower it.")

    def pixels(self, index: int) -> NDArray[Any]:
        image = self.files[index]
        pixels = (image.as_bytes if self.as_bytes else image.as_floats)(self.channels, self.size)
        return np.broadcast_to(pixels, (self.channels, *pixels.shape[1:]))


@dataclass(frozen=True)
class Images:
    files: list[ImageFile]
    folder: Path
    """For notices."""

    @classmethod
    def of(cls, paths: list[Path], folder: Path) -> Self:
        files = list(map(ImageFile.of, paths))
        if paged := [image.path.name for image in files if image.has_more_frames]:
            logger.warning("%s: using only the first frame of %s.", folder, abridge(paged))
        return cls(files, folder)

    def as_they_are(self, side: int | None) -> Decoder:
        """At the commonest size unless `side` is given, and in colour if any of them is."""
        sizes = Counter(image.size for image in self.files)
        size = (side, side) if side else sizes.most_common(1)[0][0]
        if side is None and max(size) > _MAX_DEFAULT_SIDE:
            raise InputError(
                f"data.path: the images are {size[0]}x{size[1]} pixels, which is slow to train "
                "on. Choose a size with data.image_size, for example 64."
            )
        if side is None and len(sizes) > 1:
            logger.warning("%s: images differ in size; fitting all to %dx%d.", self.folder, *size)
        channels = 1 if all(image.is_grey for image in self.files) else 3
        return Decoder(self.files, channels, size, self._take_bytes(must=False))

    def to_match(self, channels: int, size: Size, are_deep: bool) -> Decoder:
        """As the images of a run were."""
        if are_deep and (shallow := self._first_shallow):
            raise InputError(
                f"data.path: {shallow} has 8 bits a channel, and the run takes deeper images in "
                "their own units. Save it as those are."
            )
        return Decoder(self.files, channels, size, not are_deep and self._take_bytes(must=True))

    @property
    def _first_shallow(self) -> Path | None:
        return next((image.path for image in self.files if not image.is_deep), None)

    def _take_bytes(self, must: bool) -> bool:
        """Deep images keep their values, unless their top 8 bits show them well or have to do."""
        if not (deep := [image for image in self.files if image.is_deep]):
            return True
        ranges = np.array([(values.min(), values.max()) for values in map(ImageFile.values, deep)])
        is_float = np.array([image.is_float for image in deep])
        low, high = (ranges / np.where(is_float, 1, 65535)[:, None]).T
        fits, shallow = low.min() >= 0 and high.max() <= 1, self._first_shallow
        if not must and shallow is None:
            if is_float.any() and not is_float.all():
                logger.warning("%s: mixing float and integer pixels as they are.", self.folder)
            if is_float.any() or not fits or np.median(high - low) < _MIN_CONTRAST:
                return False
        elif not fits or high.max() < _MIN_CONTRAST:
            others = f"{shallow} has" if shallow else "the run's images have"
            raise InputError(
                f"data.path: {others} 8 bits a channel, and deeper ones such as {deep[0].path} "
                f"range from {ranges.min():g} to {ranges.max():g}, so they have no common scale. "
                "Save all at one depth."
            )
        logger.warning("%s: reducing %s deep images to 8 bits.", self.folder, f"{len(deep):,}")
        return True


def is_system_file(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FILES


def files_under(folder: Path) -> list[Path]:
    found = (path for path in sorted(folder.rglob("*")) if path.is_file())
    return [p for p in found if not any(map(is_system_file, p.relative_to(folder).parts))]


def is_image_file(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES
