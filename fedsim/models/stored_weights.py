"""A model's weights as a run folder holds them. Frozen ones may be left with their source."""

import hashlib
from collections.abc import Collection
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from fedsim.core.errors import InputError, abridge


class StoredWeights(NamedTuple):
    tensors: dict[str, Tensor]
    frozen_checksum: str | None = None
    """Of the `state_dict`'s other tensors, which building the model brings."""
    own: dict[str, Tensor] | None = None
    """A client's values for some of the tensors. A tied one is listed under one of its names."""


def checksum_of_the_rest(module: nn.Module, stored: Collection[str]) -> str:
    """The SHA-256 of the module's tensors that are not stored, by their names and in float32."""
    digest = hashlib.sha256()
    for name, value in sorted(module.state_dict().items()):
        if name not in stored and isinstance(value, Tensor):
            digest.update(name.encode())
            digest.update(value.float().contiguous().numpy().data)
    return digest.hexdigest()


def differing_tensors(module: nn.Module, weights: StoredWeights) -> list[str]:
    """Those that only one of the two has, or that have another shape."""
    start = weights.tensors
    shapes = {
        name: start.get(name, torch.empty(0)).shape if is_lazy(value) else value.shape
        for name, value in module.state_dict().items()
        if isinstance(value, Tensor) and (name in start or weights.frozen_checksum is None)
    }
    stored = {name: value.shape for name, value in start.items()}
    return sorted({name for name, _ in shapes.items() ^ stored.items()})


def has_the_frozen_weights(module: nn.Module, weights: StoredWeights) -> bool:
    checksum = weights.frozen_checksum
    return not checksum or checksum == checksum_of_the_rest(module, weights.tensors)


def load_earlier_run(module: nn.Module, weights: StoredWeights) -> None:
    """For `model.start_from`."""
    if changed := differing_tensors(module, weights):
        raise InputError(
            f"model.start_from: that run trained another model ({abridge(changed)} differ). Give "
            "[model] the name and options that it has in that run's scenario.toml."
        )
    if not has_the_frozen_weights(module, weights):
        raise InputError(
            "model.start_from: that run holds only a checksum of its frozen weights, and this "
            "model's are others. Build it from the same source, and with the same seed."
        )
    module.load_state_dict(weights.tensors, strict=False)


def load_weights(module: nn.Module, weights: StoredWeights) -> None:
    if changed := differing_tensors(module, weights):
        raise InputError(
            f"model.name: the model is not the one that this run began with ({abridge(changed)} "
            "differ). Put the old model back, or start a new run."
        )
    if not has_the_frozen_weights(module, weights):
        raise InputError(
            "model.name: its frozen weights are not those that this run began with, and the run "
            "folder holds only their checksum. Put back the source that run.json names under "
            '"frozen", or start a new run.'
        )
    module.load_state_dict(weights.tensors, strict=False)
    for name, value in (weights.own or {}).items():
        attrgetter(name)(module).data.copy_(value)
