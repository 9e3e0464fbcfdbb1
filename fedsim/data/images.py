"""Decoding an image file: to bytes, or with all the depth that it has."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps
from PIL.ImageFile import ImageFile as OpenImage
from PIL.TiffImagePlugin import TiffImageFile

from fedsim.core.errors import InputError

Size = tuple[int, int]
"""Width and height."""

_PNG_DEPTH, _PNG_COLOUR_TYPE = 24, 25  # places in the file
_PNG_GREY_WITH_ALPHA = 4
_TIFF_PREMULTIPLIED_ALPHA = 1


@dataclass(frozen=True)
class ImageFile:
    path: Path
    size: Size
    """The size after the EXIF orientation is applied."""
    is_grey: bool
    is_deep: bool
    """Whether it has more than 8 bits a channel."""
    is_float: bool
    has_more_frames: bool

    @classmethod
    def of(cls, path: Path) -> "ImageFile":
        with _opened(path) as image:
            is_float = image.mode == "F"
            is_deep_grey = is_float or image.mode.startswith("I")
            is_deep = is_deep_grey or _has_deep_colour(image, path)
            has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            width, height = image.size[::-1] if sideways else image.size
            is_grey = is_deep_grey or image.mode in ("1", "L", "LA")
        return cls(path, (width, height), is_grey, is_deep, is_float, has_more_frames)

    def as_bytes(self, channels: int, size: Size) -> NDArray[np.uint8]:
        """`[channels, height, width]`. A deep image must be of 16 bits, or floats from 0 to 1."""
        if self.is_deep:  # Pillow would clip it instead of scaling it
            planes = self._deep_planes()
            scaled = np.rint(planes * 255) if self.is_float else planes // 256
            pixels = scaled.astype(np.uint8).transpose(1, 2, 0)
            image = Image.fromarray(pixels[..., 0] if self.is_grey else pixels)
        else:
            with _opened(self.path) as stored:
                image = ImageOps.exif_transpose(stored)
        if image.has_transparency_data:
            white = Image.new("RGBA", image.size, "white")
            image = Image.alpha_composite(white, image.convert("RGBA"))
        image = _fitted(image.convert("L" if channels == 1 else "RGB"), size)
        return np.atleast_3d(np.asarray(image)).transpose(2, 0, 1)

    def as_floats(self, channels: int, size: Size) -> NDArray[np.float32]:
        """Like `as_bytes`, for a deep image in the file's own units. Grey gives one channel."""
        planes = self.values()
        if len(planes) > channels:
            planes = np.einsum("c,chw->hw", np.array([0.299, 0.587, 0.114], "f"), planes)[None]
        return np.stack([np.asarray(_fitted(Image.fromarray(plane), size)) for plane in planes])

    def values(self) -> NDArray[np.float32]:
        """A deep image's channels, as they were saved."""
        values = self._deep_planes()
        if len(values) == 4:  # over white, as an image of bytes is
            values = 65535 - (65535 - values[:3]) * (values[3] / 65535)
        if not np.isfinite(values).all():
            raise InputError(
                f"data.path: {self.path} has float pixels that are not finite. Fill them in, or "
                "remove the image."
            )
        return values

    def _deep_planes(self) -> NDArray[np.float32]:
        """`[channels, height, width]`, upright, with any alpha channel."""
        with _opened(self.path) as image:
            orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
            pixels = np.atleast_3d(_deep_pixels(image, self.path))[..., : len(image.getbands())]
        planes = pixels.transpose(2, 0, 1).astype(np.float32)
        return np.stack([_upright(plane, orientation) for plane in planes])


def _has_deep_colour(image: OpenImage, path: Path) -> bool:
    """Pillow opens such a file as one of 8 bits a channel."""
    if isinstance(image, TiffImageFile):
        is_deep: bool = max(image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))) > 8
        extras = image.tag_v2.get(ExifTags.Base.ExtraSamples, ())
        is_rgb = image.mode != "CMYK" and _TIFF_PREMULTIPLIED_ALPHA not in extras
    elif image.format == "PNG":
        with path.open("rb") as file:
            header = file.read(_PNG_COLOUR_TYPE + 1)
        is_deep = header[_PNG_DEPTH] > 8
        is_rgb = header[_PNG_COLOUR_TYPE] != _PNG_GREY_WITH_ALPHA
    else:
        return False
    if is_deep and not is_rgb:
        raise InputError(
            f"data.path: {path} has 16 bits a channel in a layout that cannot be read. Save it "
            "as grey or RGB."
        )
    return is_deep


def _deep_pixels(image: OpenImage, path: Path) -> NDArray[Any]:
    """The first frame as it is stored, with any channels last."""
    import imagecodecs
    import tifffile

    if image.format == "TIFF":
        with tifffile.TiffFile(path) as file:
            page = file.pages.first
            pixels = page.asarray()
        return np.moveaxis(pixels, 0, -1) if page.axes.startswith("S") else pixels
    if image.mode.startswith("RGB"):
        return imagecodecs.png_decode(path.read_bytes())
    return np.asarray(image)


def _upright(plane: NDArray[np.float32], orientation: int) -> NDArray[np.float32]:
    image = Image.fromarray(plane)
    image.getexif()[ExifTags.Base.Orientation] = orientation
    return np.asarray(ImageOps.exif_transpose(image))


def _fitted(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else ImageOps.fit(image, size)


@contextmanager
def _opened(path: Path) -> Iterator[OpenImage]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, RuntimeError, SyntaxError, Image.DecompressionBombError) as error:
        depths = " A TIFF may be grey of up to 32 bits, or colour of up to 16 bits a channel."
        raise InputError(
            f"data.path: {path} cannot be read as an image. Replace or remove it."
            + depths * (path.suffix.lower() in (".tif", ".tiff"))
        ) from error
