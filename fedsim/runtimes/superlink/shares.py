"""A file with a node's share of simulated data, scaled and ready to train on."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import load_tensors, save_tensors
from fedsim.core.tensor_groups import flatten, group
from fedsim.data.samples import ClientData, Samples, SampleStore

SHARE = "share.safetensors"
# How the names begin of the parts that each client holds out.
OWN = "clients."


def save_splits(path: Path, splits: Mapping[str, SampleStore], **more: torch.Tensor) -> None:
    save_tensors(
        path, flatten(**{split: vars(held.in_memory()) for split, held in splits.items()}) | more
    )


def splits_in(tensors: dict[str, torch.Tensor]) -> dict[str, SampleStore]:
    names = dict.fromkeys(key.partition("/")[0] for key in tensors if "/" in key)
    return {name: Samples(**group(tensors, name)) for name in names}


def save_share(path: Path, data: ClientData, held_out: Mapping[str, SampleStore]) -> None:
    """`data` is a result of `ClientData.share`, whose samples are in the order of its clients."""
    splits = {"train": data.samples} | {name: held for name, held in held_out.items() if len(held)}
    splits |= {OWN + name: part.samples for name, part in data.held_out.items()}
    offsets = {f"{OWN}{name}.offsets": part.offsets for name, part in data.held_out.items()}
    offsets["offsets"] = data.offsets
    save_splits(path, splits, **{name: torch.from_numpy(own) for name, own in offsets.items()})


def load_share(path: Path, clients: Integers) -> tuple[ClientData, dict[str, SampleStore]]:
    tensors = load_tensors(path, "Copy the device's bundle again.")
    splits = splits_in(tensors)
    if "train" not in splits or len(tensors.get("offsets", ())) != len(clients) + 1:
        raise InputError(f"{path} is not a share of `fedsim deploy init --split`. Copy one here.")

    def owned(split: str, offsets: str) -> ClientData:
        samples = splits.pop(split)
        return ClientData(samples, clients, tensors[offsets].numpy(), np.arange(len(samples)))

    own = [split for split in splits if split.startswith(OWN)]
    parts = {split.removeprefix(OWN): owned(split, f"{split}.offsets") for split in own}
    return replace(owned("train", "offsets"), held_out=parts), splits
