"""Samples that no recorded client trained on: an audit's blind guesses and its non-members."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import save_tensors
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.stages.base import Stage
from fedsim.federation.stages.context import StageContext
from fedsim.federation.stages.recording.store import reference_path

_MOST_SAMPLES = 4000
_MOST_BYTES = 32 * 2**20


@dataclass
class ReferenceWriter(Stage):
    tensors: dict[str, Tensor]

    def open(self, folder: Path) -> None:
        if not (path := reference_path(folder)).exists():
            path.parent.mkdir(exist_ok=True)
            save_tensors(path, self.tensors)

    def __reduce__(self) -> tuple[Any, ...]:
        """The nodes have no use for the server's samples, and get a stage that does nothing."""
        return Stage, ()


def reference_stages(context: StageContext, recorded: Collection[int]) -> list[Stage]:
    """Prefer the server's held-out samples, then the clients', then other clients' own."""
    data, seed = context.data, context.evaluator.federation.seed
    for split in ("test", "validation"):
        if (held := context.evaluator.held_out.get(split)) is not None:
            return _writer(held, np.arange(len(held)), np.full(len(held), -1), False, seed)
    if context.on_devices:
        return []
    for part in data.held_out.values():
        return _writer(part.samples, *_owned(part, part.clients), False, seed)
    others = np.setdiff1d(data.clients, list(recorded))
    return _writer(data.samples, *_owned(data, others), True, seed)


def _owned(data: ClientData, clients: Integers) -> tuple[Integers, Integers]:
    rows, sizes = data.rows_of(clients)
    return rows, np.repeat(clients, sizes)


def _writer(
    samples: SampleStore, rows: Integers, owners: Integers, trained_on: bool, seed: int
) -> list[Stage]:
    if not len(rows):
        return []
    count = min(_MOST_SAMPLES, 1 + _MOST_BYTES // samples.sample_bytes)
    chosen = np.random.default_rng(seed).permutation(len(rows))[:count]
    inputs, labels = samples[rows[chosen]].whole().map(Tensor.cpu)
    about = {"owners": torch.from_numpy(owners[chosen]), "trained_on": torch.tensor(trained_on)}
    return [ReferenceWriter({"inputs": inputs, "labels": labels, **about})]
