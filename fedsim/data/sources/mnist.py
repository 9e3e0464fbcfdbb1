"""MNIST and Fashion-MNIST, from their IDX files."""

import math
from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import read_bytes
from fedsim.data.samples import Samples
from fedsim.data.sources.published import PublishedImages

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)


class Mnist(PublishedImages):
    """70,000 handwritten digits of 28x28 pixels (LeCun, Cortes and Burges)."""

    cache_name = "mnist"
    url = "https://ossci-datasets.s3.amazonaws.com/mnist/"
    checksums: ClassVar[dict[str, str]] = {
        _FILES[0]: "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        _FILES[1]: "d53e105ee54ea40749a09fcbcd1e9432",
        _FILES[2]: "9fb629c4189551a2d022fa330f9573f3",
        _FILES[3]: "ec29112dd5afa0611ce80d1b7f02629c",
    }
    classes = tuple("0123456789")
    torchvision_folder: ClassVar[str] = "MNIST"

    def read(self, folder: Path) -> tuple[Samples, Samples] | None:
        for place in (folder, folder / "raw", folder / self.torchvision_folder / "raw"):
            paths = [path for name in _FILES if (path := _find(place, name))]
            if len(paths) == len(_FILES):
                return self._samples(*paths[:2]), self._samples(*paths[2:])
        return None

    def _samples(self, images_path: Path, labels_path: Path) -> Samples:
        images, labels = _read_idx(images_path, 3), _read_idx(labels_path, 1)
        if len(images) != len(labels) or labels.max() >= len(self.classes):
            raise InputError(
                f"data.path: {labels_path} does not hold one of {len(self.classes)} labels for "
                f"each image of {images_path.name}. Get fresh copies of both."
            )
        return Samples(images[:, None], labels.long())


class FashionMnist(Mnist):
    """70,000 pictures of clothes, of 28x28 pixels (Xiao, Rasul and Vollgraf)."""

    cache_name = "fashion-mnist"
    url = "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/"
    checksums: ClassVar[dict[str, str]] = {
        _FILES[0]: "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        _FILES[1]: "25c81989df183df01b3e8a0aad5dffbe",
        _FILES[2]: "bef4ecab320f06d8554ea6380940ec79",
        _FILES[3]: "bb300cfdad3c16e7a12a480ee83cd310",
    }
    classes = (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    )
    torchvision_folder = "FashionMNIST"


def _find(folder: Path, name: str) -> Path | None:
    """The file as published, unzipped, or as Windows' unzippers rename it."""
    unzipped = name.removesuffix(".gz")
    names = (name, unzipped, unzipped.replace("-idx", ".idx"))
    return next((folder / n for n in names if (folder / n).is_file()), None)


def _read_idx(path: Path, dimensions: int) -> Tensor:
    content = read_bytes(path)
    start = 4 + 4 * dimensions
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    expected = math.prod(shape)
    if content[:4] != bytes([0, 0, 8, dimensions]) or not 0 < expected == len(content) - start:
        raise InputError(f"data.path: {path} is not a whole IDX file. Get a fresh copy.")
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=start).view(shape)
