import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch
from PIL import ExifTags, Image

from fedsim import InputError
from fedsim.data.dataset import load_dataset
from fedsim.data.source import Wanted
from fedsim.data.sources.folder import ImageFolder

RAMP = np.arange(12).reshape(3, 4)
COLOURS = np.stack([RAMP, 300 * RAMP, 7 + RAMP], axis=2).astype(np.uint16)


def write_png(path, pixels):
    """By the specification, since Pillow writes no 16-bit colour."""

    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = struct.pack(">IIBBBBB", 4, 3, 16, 2 if pixels.ndim == 3 else 0, 0, 0, 0)
    rows = zlib.compress(b"".join(b"\0" + row.astype(">u2").tobytes() for row in pixels))
    chunks = chunk(b"IHDR", header) + chunk(b"IDAT", rows) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)


def load(*images, suffix="tif", spec=None, root="set", **saving):
    for number, pixels in enumerate(images):
        path = Path(root, f"class {number}", f"scan.{suffix}")
        path.parent.mkdir(parents=True, exist_ok=True)
        (write_png if suffix == "png" else tifffile.imwrite)(path, pixels, **saving)
    source = ImageFolder(path=root, test_fraction=0, standardize=False)
    data = load_dataset(source, Wanted(spec=spec))
    return data.spec, data.spec.prepare(data.train, torch.float64).inputs.numpy()


@pytest.mark.parametrize(
    ("pixels", "saving"),
    [
        (RAMP.astype(np.uint16), {}),
        (RAMP.astype(np.uint16), {"byteorder": ">"}),
        (RAMP.astype(np.uint16), {"suffix": "png"}),
        ((RAMP + 40_000).astype(np.uint16), {}),
        ((200 * RAMP - 1000).astype(np.int16), {}),
        ((100_000 * RAMP).astype(np.int32), {}),
        ((RAMP * 2**28).astype(np.uint32), {}),
        ((RAMP / 1000).astype(np.float32), {}),
        (COLOURS, {}),
        (COLOURS, {"compression": "zlib"}),
        (COLOURS, {"compression": "lzw", "predictor": True}),
        (COLOURS, {"photometric": "rgb", "planarconfig": "contig", "byteorder": ">"}),
        (COLOURS, {"suffix": "png"}),
    ],
)
def test_deep_images_keep_their_values_on_one_scale(pixels, saving):
    both = np.stack([pixels, pixels // 2 if pixels.dtype.kind != "f" else pixels / 2])
    _, inputs = load(*both, **saving)
    expected = both.reshape(2, 3, 4, -1).transpose(0, 3, 1, 2) / float(both.max())
    np.testing.assert_allclose(inputs, expected, rtol=1e-6)


def test_colour_in_separate_planes_is_not_misread():
    planes = COLOURS.transpose(2, 0, 1)
    _, inputs = load(planes, planes, photometric="rgb", planarconfig="separate")
    np.testing.assert_allclose(inputs[0], planes / planes.max(), rtol=1e-6)


def test_deep_inks_are_not_taken_for_colours():
    inks = np.zeros((3, 4, 4), np.uint16)
    with pytest.raises(InputError, match="Save it as grey or RGB"):
        load(inks, inks, photometric="separated")


@pytest.mark.parametrize("pixels", [RAMP.astype(np.uint16), COLOURS])
def test_a_deep_image_is_turned_upright(pixels):
    square = np.atleast_3d(pixels)[:, :3]
    turn_clockwise = (ExifTags.Base.Orientation, "H", 1, 6)
    _, inputs = load(square.squeeze(), square.squeeze(), extratags=[turn_clockwise])
    upright = np.rot90(square, -1).transpose(2, 0, 1)
    np.testing.assert_allclose(inputs[0], upright / upright.max(), rtol=1e-6)


def test_bright_16_bit_images_are_reduced_to_bytes_with_a_notice(caplog):
    pixels = (5000 * RAMP).astype(np.uint16)
    np.testing.assert_allclose(load(pixels, pixels)[1][0, 0], pixels // 256 / 255)
    assert "reducing 2 deep images to 8 bits" in caplog.text


def test_a_device_reads_deep_images_on_the_federations_scale():
    dim = RAMP.astype(np.uint16)
    spec, _ = load(dim, 10 * dim)
    np.testing.assert_allclose(load(dim, spec=spec, root="device")[1][0, 0], RAMP / 110)
    with pytest.raises(InputError, match="has 8 bits a channel"):
        load(RAMP.astype(np.uint8), spec=spec, root="device")


def test_depths_are_mixed_only_where_they_have_a_common_scale():
    shallow = RAMP.astype(np.uint8)
    _, inputs = load(shallow, (RAMP * 20 / 255).astype(np.float32))
    np.testing.assert_allclose(inputs[:, 0] * 255, [RAMP, 20 * RAMP])
    with pytest.raises(InputError, match="range from 0 to 11, so they have no common scale"):
        load(shallow, RAMP.astype(np.uint16))
    with pytest.raises(InputError, match="not finite"):
        load(shallow, np.full((3, 4), np.nan, np.float32))


def test_further_frames_are_mentioned(caplog):
    Path("set/stack").mkdir(parents=True)
    first, second = (Image.new("L", (4, 3), grey) for grey in (51, 255))
    first.save("set/stack/z.tif", save_all=True, append_images=[second])
    assert load(RAMP.astype(np.uint8))[1][1].max() == 0.2
    assert "only the first frame of z.tif" in caplog.text
