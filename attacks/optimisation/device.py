"""Where an attack runs."""

from contextlib import AbstractContextManager, nullcontext

import torch


def tensors_on(device: torch.device) -> AbstractContextManager[object]:
    """Meanwhile new tensors are made there."""
    return device if device.type == "cuda" else nullcontext()
