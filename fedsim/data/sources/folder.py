"""Images in a folder for each class."""

import logging
from collections import Counter
from itertools import zip_longest
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageOps
from pydantic import PositiveInt

from fedsim.data.labels import number_labels
from fedsim.data.samples import Samples
from fedsim.data.source import DataSource, RawData, Wanted
from fedsim.data.spec import DataSpec, Scaling
from fedsim.errors import InputError, abridge
from fedsim.limits import require_memory
from fedsim.storage.text_files import fold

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
_LARGEST_UNASKED_SIDE = 256

_Labelled = list[tuple[Path, str]]


class ImageFolder(DataSource):
    """Images in path/train/CLASS and path/test/CLASS, or in path/CLASS."""

    path: Path
    """The folder."""
    image_size: PositiveInt | None = None
    """Scale and crop every image to this many pixels a side. Left out: the commonest size."""

    def load(self, wanted: Wanted) -> RawData:
        splits = self._splits()
        files = [pair for split in splits for pair in split]
        labels, classes = number_labels([name for _, name in files])
        if len(classes) < (1 if wanted.spec else 2):
            raise InputError(
                f"data.path: found {len(classes)} folders of images in {self.path}, and two or "
                "more classes are needed. Lay them out as CLASS/*.jpg or train/CLASS/*.jpg."
            )
        images = torch.from_numpy(self._pixels([path for path, _ in files], wanted.spec))
        samples, boundary = Samples(images, torch.from_numpy(labels)), len(splits[0])
        spec = DataSpec(
            kind="image",
            input_shape=tuple(images.shape[1:]),
            classes=classes,
            input_scaling=Scaling(divisor=255),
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

    def _pixels(self, paths: list[Path], spec: DataSpec | None) -> NDArray[np.uint8]:
        mode, size = self._format(paths) if spec is None else _format_of(spec)
        needed = 5 * len(paths) * len(mode) * size[0] * size[1]  # as bytes, and then scaled
        require_memory(needed, f"data.path: {len(paths):,} images", "Lower data.image_size.")
        pixels = np.empty((len(paths), len(mode), size[1], size[0]), np.uint8)
        for row, path in enumerate(paths):
            pixels[row] = np.atleast_3d(np.asarray(_decode(path, mode, size))).transpose(2, 0, 1)
        return pixels

    def _format(self, paths: list[Path]) -> tuple[str, tuple[int, int]]:
        headers = [_header(path) for path in paths]
        sizes = Counter(size for size, _ in headers)
        size = (self.image_size,) * 2 if self.image_size else sizes.most_common(1)[0][0]
        if self.image_size is None and max(size) > _LARGEST_UNASKED_SIDE:
            raise InputError(
                f"data.path: the images are {size[0]}x{size[1]} pixels, and all are held in "
                "memory. Set data.image_size, for example to 64."
            )
        if self.image_size is None and len(sizes) > 1:
            logger.warning("%s: images differ in size; fitting all to %dx%d.", self.path, *size)
        return "L" if all(grey for _, grey in headers) else "RGB", size


def _format_of(spec: DataSpec) -> tuple[str, tuple[int, int]]:
    channels, height, width = spec.input_shape
    return "L" if channels == 1 else "RGB", (width, height)


def _entries(folder: Path) -> list[Path]:
    return sorted(entry for entry in folder.iterdir() if not _is_clutter(entry.name))


def _is_clutter(name: str) -> bool:
    return name.startswith(".") or name.casefold() in _SYSTEM_FILES


def _labelled_images(root: Path) -> _Labelled:
    """The classes take turns, so that the first so many images cover them all."""
    by_class: list[_Labelled] = []
    strays: list[str] = []
    for folder in filter(Path.is_dir, _entries(root)):
        files = [
            path
            for path in sorted(folder.rglob("*"))
            if path.is_file() and not any(map(_is_clutter, path.relative_to(folder).parts))
        ]
        by_class.append([(p, folder.name) for p in files if p.suffix.lower() in _SUFFIXES])
        strays += [str(p.relative_to(root)) for p in files if p.suffix.lower() not in _SUFFIXES]
    if strays:
        logger.warning("%s: passing over %s, which are not images.", root, abridge(strays))
    return [pair for turn in zip_longest(*by_class) for pair in turn if pair is not None]


def _header(path: Path) -> tuple[tuple[int, int], bool]:
    """An image's upright size, and whether it is grey."""
    try:
        with Image.open(path) as image:
            sideways = image.getexif().get(0x0112, 1) > 4
            width, height = image.size[::-1] if sideways else image.size
            return (width, height), image.mode in ("1", "L", "LA") or image.mode.startswith("I")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        raise _unreadable(path) from error


def _decode(path: Path, mode: str, size: tuple[int, int]) -> Image.Image:
    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
    except (OSError, ValueError) as error:
        raise _unreadable(path) from error
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert(mode)
    return image if image.size == size else ImageOps.fit(image, size)


def _unreadable(path: Path) -> InputError:
    return InputError(f"data.path: {path} cannot be read as an image. Replace or remove it.")
