"""Whether a model looks built to copy single samples into its update.

A dense layer's row changes by a sum of the inputs that fire its unit. A server that lies can make
each unit fire for about one sample (Boenisch et al., "When the Curious Abandon Honesty", 2023), or
give all units one direction and thresholds in a row, so that neighbours differ by one sample (Fowl
et al., "Robbing the Fed", 2022). Either survives secure aggregation.
"""

from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedsim.data.samples import SampleStore
from fedsim.training.model import Model

_SAMPLES, _LEAST_UNITS = 256, 16
_LEAST_FIRING = 0.02
_PARALLEL = 0.9999


@torch.no_grad()
def sign_of_planting(model: Model, samples: SampleStore) -> str | None:
    """In words that tell nothing more of the samples. The model has the weights to be judged."""
    names = {part: n for n, part in model.module.named_modules() if isinstance(part, nn.Linear)}
    fired: dict[nn.Linear, list[Tensor]] = {}

    def hook(layer: nn.Linear, _: Any, outputs: Tensor) -> None:
        # A layer that starts at zero, as in LoRA, is not silent.
        fired.setdefault(layer, []).append((outputs >= 0).float().mean(dim=-1))

    rows = np.linspace(0, len(samples) - 1, min(len(samples), _SAMPLES)).astype(np.int64)
    with ExitStack() as stack:
        for layer in names:
            stack.callback(layer.register_forward_hook(hook).remove)
        for _ in model.predictions(samples[rows]):
            pass
    for layer, shares in list(fired.items())[:-1]:
        # A layer that takes a vector for each token is often this sparse in an honest model.
        if layer.out_features < _LEAST_UNITS or shares[0].dim() != 1:
            continue
        if torch.cat(shares).mean() < _LEAST_FIRING:
            return f"hardly any unit of the layer '{names[layer]}' fires"
        if layer.in_features > 1 and _are_parallel(layer.weight):
            return f"the units of the layer '{names[layer]}' all have one direction"
    return None


def _are_parallel(rows: Tensor) -> bool:
    longest = rows[rows.norm(dim=1).argmax()]
    return bool(functional.cosine_similarity(rows, longest[None]).abs().median() > _PARALLEL)
