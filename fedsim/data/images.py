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

from fedsim.core.errors import InputError

Size = tuple[int, int]
"""Width and height."""

_OTHER_BYTE_ORDER = {"16B": "16L", "16L": "16B", "16N": "16B" if np.little_endian else "16L"}
_UNSIGNED = (1,)
_PLANES, _BITS = ExifTags.Base.PlanarConfiguration, ExifTags.Base.BitsPerSample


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
            layout, is_float = _layout(image), image.mode == "F"
            is_deep_grey = is_float or image.mode.startswith("I")
            is_deep_colour = layout[-3:] in _OTHER_BYTE_ORDER and not layout.startswith("BGR")
            if (
                _tag(image, _PLANES, 1) == 2
                and _tag(image, _BITS, (8,))[-1] > 8
                and not is_deep_grey
            ):
                raise InputError(
                    f"data.path: {path} has 16 bits a channel in separate planes, which cannot be "
                    'read. Save it with the channels interleaved ("contiguous").'
                )
            has_more_frames = image.format != "MPO" and getattr(image, "is_animated", False)
            sideways = image.getexif().get(ExifTags.Base.Orientation, 1) > 4
            width, height = image.size[::-1] if sideways else image.size
            is_grey = is_deep_grey or image.mode in ("1", "L", "LA")
        is_deep = is_deep_grey or is_deep_colour
        return cls(path, (width, height), is_grey, is_deep, is_float, has_more_frames)

    def as_bytes(self, channels: int, size: Size) -> NDArray[np.uint8]:
        """`[channels, height, width]`. A deep image must be of 16 bits, or floats from 0 to 1."""
        image = self._upright()
        if self.is_deep and self.is_grey:  # Pillow would clip it instead of scaling it
            values = np.asarray(image)
            scaled = np.rint(values * 255) if self.is_float else values >> 8
            image = Image.fromarray(scaled.astype(np.uint8))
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
        if self.is_grey:
            values = np.asarray(self._upright())[None]
            if values.dtype == np.int32 and self._is_unsigned_tiff():
                values = values.view(np.uint32)
        else:
            high, low = (np.asarray(self._upright(low), np.float32) for low in (False, True))
            values = (256 * high + low).transpose(2, 0, 1)
            if len(values) == 4:  # over white, as an image of bytes is
                values = 65535 - (65535 - values[:3]) * (values[3] / 65535)
        if not np.isfinite(values).all():
            raise InputError(
                f"data.path: {self.path} has float pixels that are not finite. Fill them in, or "
                "remove the image."
            )
        return values.astype(np.float32)

    def _upright(self, low_bytes: bool = False) -> Image.Image:
        with _opened(self.path) as image:
            if low_bytes:
                self._swap_byte_order(image)
            return ImageOps.exif_transpose(image)

    def _swap_byte_order(self, image: OpenImage) -> None:
        """Of 16-bit colour Pillow keeps the high bytes; told the wrong order, the low ones."""
        layout = _layout(image)
        if not layout.startswith(("RGB;", "RGBA;", "RGBX;")):
            raise InputError(
                f"data.path: {self.path} has 16 bits a channel in a layout ({layout}) of which "
                "only 8 can be read. Save it as grey or RGB."
            )
        swapped = layout[:-3] + _OTHER_BYTE_ORDER[layout[-3:]]
        image.tile = [
            tile._replace(
                args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            )
            for tile in image.tile
        ]

    def _is_unsigned_tiff(self) -> bool:
        with _opened(self.path) as image:
            sample_format = _tag(image, ExifTags.Base.SampleFormat, _UNSIGNED)
            return image.format == "TIFF" and sample_format == _UNSIGNED


def _layout(image: OpenImage) -> str:
    """Pillow's name for how the file stores a pixel, such as "RGB;16B"."""
    arguments = image.tile[0].args if image.tile else None
    return str(arguments[0] if isinstance(arguments, tuple) and arguments else arguments)


def _tag(image: OpenImage, tag: int, default: Any) -> Any:
    return getattr(image, "tag_v2", {}).get(tag, default)


def _fitted(image: Image.Image, size: Size) -> Image.Image:
    return image if image.size == size else ImageOps.fit(image, size)


@contextmanager
def _opened(path: Path) -> Iterator[OpenImage]:
    try:
        with Image.open(path) as image:
            yield image
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        depths = " A TIFF may be grey of up to 32 bits, or colour of up to 16 bits a channel."
        raise InputError(
            f"data.path: {path} cannot be read as an image. Replace or remove it."
            + depths * (path.suffix.lower() in (".tif", ".tiff"))
        ) from error
