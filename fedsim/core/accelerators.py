"""Choosing a GPU, moving values there without waiting for it, and how much fits."""

from typing import Any, Literal, get_args

import torch
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.errors import InputError

DeviceName = Literal["auto", "cpu", "cuda"]


def chosen_device(name: str, setting: str) -> torch.device:
    """A device that was asked for by this `setting` is used, or refused."""
    if name not in get_args(DeviceName):
        raise InputError(f'{setting}: "{name}" is not known. Use "auto", "cpu" or "cuda".')
    if name != "cpu" and torch.cuda.is_available():
        return torch.device("cuda")
    if name == "cuda":
        raise no_cuda_error(setting)
    return torch.device("cpu")


def no_cuda_error(setting: str) -> InputError:
    return InputError(
        f'{setting}: no CUDA device was found. Set it to "auto", or install a CUDA build of '
        "PyTorch."
    )


def uploaded(array: NDArray[Any], device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """CUDA has staged the values when this returns. Apple's GPU would read them once freed."""
    values = torch.from_numpy(array).to(dtype=dtype)
    return values.to(device, non_blocking=device.type == "cuda")


def memory_of(gpu: torch.device) -> int:
    """All of it, since what is free changes from run to run, and results must not follow that."""
    return int(torch.cuda.get_device_properties(gpu).total_memory)
