"""The settings of a process that trains."""

import ctypes
import platform
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
import torch.utils.deterministic
from torch import Tensor

# The numbers of mallopt's parameters, and their values.
_MALLOC = {"M_TRIM_THRESHOLD": (-1, 256 * 2**20), "M_MMAP_THRESHOLD": (-3, 32 * 2**20)}
_WORTH_A_THREAD = 2**18


def allocated_cpus() -> int:
    """The CPUs that this process may use, which in a job or container are not all the host's."""
    import joblib

    return int(joblib.cpu_count())


def share_rows(work: Callable[[list[int]], None], rows: Tensor) -> None:
    """Give each of PyTorch's cores some of the rows' numbers, for work that releases the GIL."""
    threads = max(1, min(torch.get_num_threads(), len(rows), rows.numel() // _WORTH_A_THREAD))
    own, *others = (part.tolist() for part in np.array_split(np.arange(len(rows)), threads))
    with ThreadPoolExecutor() as pool:
        started = pool.map(work, others)
        work(own)
        list(started)


@contextmanager
def training_process(max_threads: int | None = None) -> Iterator[None]:
    """Keep PyTorch within the CPU allocation, and cuDNN from choosing kernels by timing."""
    _keep_freed_memory()
    threads = torch.get_num_threads()
    torch.set_num_threads(min(threads, allocated_cpus(), max_threads or threads))
    try:
        with _repeatable_cudnn():
            yield
    finally:
        torch.set_num_threads(threads)


@contextmanager
def deterministic_kernels(
    device: torch.device, otherwise: Literal["warn", "error"] = "warn"
) -> Iterator[None]:
    """Many of a GPU's kernels add in whichever order their threads arrive, unless told not to."""
    if device.type != "cuda":
        yield
        return
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(otherwise)
    settings.fill_uninitialized_memory = False
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


@contextmanager
def _repeatable_cudnn() -> Iterator[None]:
    """`cudnn.flags` fails once the user has set `fp32_precision`, which replaces `allow_tf32`."""
    cudnn: Any = torch.backends.cudnn
    operators = cudnn.conv, cudnn.rnn
    precisions = [operator.fp32_precision for operator in operators]
    before = cudnn.deterministic, cudnn.benchmark
    cudnn.deterministic, cudnn.benchmark, cudnn.allow_tf32 = True, False, False
    try:
        yield
    finally:
        cudnn.deterministic, cudnn.benchmark = before
        cudnn.allow_tf32 = "tf32" in precisions
        for operator, precision in zip(operators, precisions, strict=True):
            operator.fp32_precision = precision


def _keep_freed_memory() -> None:
    """glibc would return each step's tensors to the system, and fault them in again at the next."""
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _MALLOC.values():
            ctypes.CDLL(None).mallopt(parameter, value)
