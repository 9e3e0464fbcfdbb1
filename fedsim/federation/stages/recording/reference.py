"""Samples that no recorded client trained on: an audit's blind guesses and its non-members."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.plan import Plan

_MOST_SAMPLES = 4000
_MOST_BYTES = 32 * 2**20


def reference_samples(
    plan: Plan, held_out: dict[str, SampleStore], recorded: Collection[int]
) -> dict[str, Tensor]:
    """Prefer the server's held-out samples, then the clients', then other clients' own."""
    data, seed = plan.data, plan.federation.seed
    for split in ("test", "validation"):
        if (held := held_out.get(split)) is not None:
            return _some(held, np.arange(len(held)), np.full(len(held), -1), False, seed)
    if plan.on_devices:
        return {}
    for part in data.held_out.values():
        return _some(part.samples, *_owned(part, part.clients), False, seed)
    others = np.setdiff1d(data.clients, list(recorded))
    return _some(data.samples, *_owned(data, others), True, seed)


def _owned(data: ClientData, clients: Integers) -> tuple[Integers, Integers]:
    rows, sizes = data.rows_of(clients)
    return rows, np.repeat(clients, sizes)


def _some(
    samples: SampleStore, rows: Integers, owners: Integers, trained_on: bool, seed: int
) -> dict[str, Tensor]:
    if not len(rows):
        return {}
    count = min(_MOST_SAMPLES, 1 + _MOST_BYTES // samples.sample_bytes)
    chosen = np.random.default_rng(seed).permutation(len(rows))[:count]
    inputs, labels = samples[rows[chosen]].whole().map(Tensor.cpu)
    about = {"owners": torch.from_numpy(owners[chosen]), "trained_on": torch.tensor(trained_on)}
    return {"inputs": inputs, "labels": labels, **about}
