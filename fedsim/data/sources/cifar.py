"""CIFAR-10, from its binary version. The Python version is pickled, so it is not read."""

import tarfile
import zlib
from pathlib import Path
from typing import ClassVar

import torch

from fedsim.core.errors import InputError
from fedsim.core.storage.text_files import read_bytes
from fedsim.data.samples import Samples
from fedsim.data.sources.published import PublishedImages

_ARCHIVE = "cifar-10-binary.tar.gz"
_TRAIN = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_TEST = ("test_batch.bin",)
_RECORD_BYTES = 1 + 3 * 32 * 32


class Cifar10(PublishedImages):
    """60,000 colour pictures of 32x32 pixels in ten classes (Krizhevsky)."""

    cache_name = "cifar10"
    url = "https://www.cs.toronto.edu/~kriz/"
    checksums: ClassVar[dict[str, str]] = {_ARCHIVE: "c32a1d4ab5d03f1284b67883e8d87530"}
    classes = (
        *("airplane", "automobile", "bird", "cat", "deer"),
        *("dog", "frog", "horse", "ship", "truck"),
    )

    def read(self, folder: Path) -> tuple[Samples, Samples] | None:
        files = _unpacked(folder) or _unpacked(folder / "cifar-10-batches-bin") or _packed(folder)
        if files:
            return _samples(files, _TRAIN, folder), _samples(files, _TEST, folder)
        pickled = ("cifar-10-batches-py", "cifar-10-python.tar.gz", "data_batch_1")
        if self.path is not None and any((folder / name).exists() for name in pickled):
            raise InputError(
                f"data.path: {folder} holds the Python version of CIFAR-10, and fedsim opens no "
                f"pickles. Put {self.url}{_ARCHIVE} there, or leave data.path out to download it."
            )
        return None


def _unpacked(folder: Path) -> dict[str, bytes]:
    paths = [folder / name for name in _TRAIN + _TEST]
    return {p.name: read_bytes(p) for p in paths} if all(p.is_file() for p in paths) else {}


def _packed(place: Path) -> dict[str, bytes]:
    path = place if place.is_file() else place / _ARCHIVE
    if not path.is_file():
        return {}
    try:
        with tarfile.open(path) as archive:
            files = {
                name: file.read()
                for member in archive
                if (name := Path(member.name).name) in _TRAIN + _TEST
                and (file := archive.extractfile(member))
            }
    except (tarfile.TarError, OSError, EOFError, zlib.error) as error:
        raise InputError(f"data.path: {path} is damaged. Get a fresh copy.") from error
    return files if len(files) == len(_TRAIN + _TEST) else {}


def _samples(files: dict[str, bytes], names: tuple[str, ...], folder: Path) -> Samples:
    for name in names:
        content = files[name]
        if not content or len(content) % _RECORD_BYTES or max(content[::_RECORD_BYTES]) > 9:
            raise InputError(f"data.path: {name} in {folder} is damaged. Get a fresh copy.")
    joined = bytearray().join(files[name] for name in names)
    records = torch.frombuffer(joined, dtype=torch.uint8).view(-1, _RECORD_BYTES)
    return Samples(records[:, 1:].reshape(-1, 3, 32, 32).contiguous(), records[:, 0].long())
