"""Holding a device's process to the threads and the memory that its owner allows."""

import resource
import sys

import psutil
import torch

from fedsim.core.errors import InputError
from fedsim.runtimes.superlink.device_settings import FILE, DeviceSettings

_ROOM_TO_WORK = 2**27


def keep_within(settings: DeviceSettings) -> None:
    if settings.max_threads is not None:
        torch.set_num_threads(min(torch.get_num_threads(), settings.max_threads))
    if settings.max_memory_gb is not None:
        _limit_memory(int(settings.max_memory_gb * 1e9))


def _limit_memory(most: int) -> None:
    """The kernel then fails an allocation beyond it. It does not count the libraries' code."""
    if sys.platform != "linux":
        raise InputError(f"{FILE}: max_memory_gb works only on Linux. Leave it out.")
    if most < (least := psutil.Process().memory_info().data + _ROOM_TO_WORK):
        raise InputError(f"{FILE}: max_memory_gb: the device needs {least / 1e9:.2f}. Raise it.")
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    most = most if hard == resource.RLIM_INFINITY else min(most, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (most, hard))
