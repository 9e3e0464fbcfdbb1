"""Safetensors files, written atomically."""

from pathlib import Path

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from fedsim.errors import InputError
from fedsim.storage.atomic import write_atomically
from fedsim.storage.text_files import read_bytes


def save_tensors(path: Path, tensors: dict[str, Tensor]) -> None:
    """Tied tensors are stored under each of their names, so that any loader finds them."""
    separate: dict[str, Tensor] = {}
    storages = set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage()
        is_view = storage.data_ptr() in storages or storage.nbytes() != tensor.nbytes
        separate[name] = tensor.clone(memory_format=torch.contiguous_format) if is_view else tensor
        storages.add(storage.data_ptr())
    write_atomically(path, safetensors.torch.save(separate))


def require_whole(path: Path, remedy: str) -> None:
    """From its header alone, which gives its length."""
    try:
        with safetensors.safe_open(path, "pt"):
            return
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is damaged or missing ({error}). {remedy}") from error


def load_tensors(path: Path, remedy: str) -> dict[str, Tensor]:
    try:
        return dict(sorted(safetensors.torch.load(read_bytes(path)).items()))
    except SafetensorError as error:
        raise InputError(f"{path} is damaged ({error}). {remedy}") from error
