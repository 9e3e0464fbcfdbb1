"""Where an attack runs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch


@contextmanager
def attack_device() -> Iterator[torch.device]:
    """CUDA if there is one. Meanwhile new tensors are made there."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    with device if device.type == "cuda" else nullcontext():
        yield device
