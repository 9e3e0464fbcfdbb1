"""Safetensors files, written atomically and with a checksum.

The header begins with metadata that holds the CRC-32 of all that follows it. Any safetensors
reader opens such a file, and one without that beginning is read unchecked.
"""

import errno
import zlib
from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import atomic_file
from fedsim.core.storage.text_files import read_bytes

# Hugging Face's loaders refuse metadata that does not name a format.
_OPENING = b'{"__metadata__":{"format":"pt","fedsim_crc32":"'
_LENGTH_BYTES = _DIGITS = 8
_CHECKED_FROM = _LENGTH_BYTES + len(_OPENING) + _DIGITS
_BLOCK_BYTES = 2**22


class DamagedFileError(Exception):
    """A file is missing, or is not as it was written."""


def save_tensors(path: Path, tensors: dict[str, Tensor], backup: Path | None = None) -> int:
    """Returns the checksum. The file that was at `path` becomes `backup`."""
    plain = memoryview(safetensors.torch.save(_separate(tensors)))
    end = _LENGTH_BYTES + int.from_bytes(plain[:_LENGTH_BYTES], "little")
    entries = b'"}' + b"," * bool(tensors) + bytes(plain[_LENGTH_BYTES + 1 : end])
    entries += b" " * (-(_CHECKED_FROM + len(entries)) % 8)  # keeps the tensors aligned
    checksum = zlib.crc32(plain[end:], zlib.crc32(entries))
    header = _OPENING + b"%08x" % checksum + entries
    with atomic_file(path, backup) as file:
        file.write(len(header).to_bytes(_LENGTH_BYTES, "little") + header)
        file.write(plain[end:])
    return checksum


def _separate(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Tied tensors are stored under each of their names, so that any loader finds them."""
    separate: dict[str, Tensor] = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor
        storages.add(storage.data_ptr())
    return separate


def verify(path: Path, needs_checksum: bool) -> int:
    """The checksum of a file that is whole, read a block at a time."""
    try:
        with path.open("rb") as file:
            stated, checksum = _stated_checksum(file.read(_CHECKED_FROM)), 0
            while block := file.read(_BLOCK_BYTES):
                checksum = zlib.crc32(block, checksum)
        with safetensors.safe_open(path, "pt"):
            if stated == b"%08x" % checksum or (stated is None and not needs_checksum):
                return checksum
    except FileNotFoundError as error:
        raise DamagedFileError(f"{path} is missing") from error
    except SafetensorError as error:
        raise DamagedFileError(f"{path} is damaged") from error
    except OSError as error:
        if error.errno != errno.EIO:
            raise InputError(f"Cannot read {path}: {error.strerror}. Make it readable.") from error
    raise DamagedFileError(f"{path} is damaged")


def load_tensors(path: Path, remedy: str) -> dict[str, Tensor]:
    content = read_bytes(path)
    stated = _stated_checksum(content)
    if stated and stated != b"%08x" % zlib.crc32(memoryview(content)[_CHECKED_FROM:]):
        raise InputError(f"{path} is damaged (its checksum does not match). {remedy}")
    try:
        return dict(sorted(safetensors.torch.load(content).items()))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from error


def _stated_checksum(content: bytes) -> bytes | None:
    has_one = content.startswith(_OPENING, _LENGTH_BYTES)
    return content[_CHECKED_FROM - _DIGITS : _CHECKED_FROM] if has_one else None
