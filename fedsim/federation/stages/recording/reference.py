"""Samples that no recorded client trained on: an audit's public data and its non-members."""

from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.data.samples import ClientData, SampleStore
from fedsim.federation.plan import Plan
from fedsim.federation.stages.recording.store import as_truth

_MOST_SAMPLES = 4000
_MOST_BYTES = 32 * 2**20


def reference_samples(
    plan: Plan, held_out: dict[str, SampleStore], recorded: Collection[int]
) -> dict[str, Tensor]:
    """Prefer the server's held-out samples, then the clients', then other clients' own."""
    data = plan.data
    for split in ("test", "validation"):
        if (held := held_out.get(split)) is not None:
            return _some(held, np.arange(len(held)), np.full(len(held), -1), False, plan)
    if plan.on_devices:
        return {}
    for part in data.held_out.values():
        return _some(part.samples, *_owned(part, part.clients), False, plan)
    others = np.setdiff1d(data.clients, list(recorded))
    return _some(data.samples, *_owned(data, others), True, plan)


def _owned(data: ClientData, clients: Integers) -> tuple[Integers, Integers]:
    rows, sizes = data.rows_of(clients)
    return rows, np.repeat(clients, sizes)


def _some(
    samples: SampleStore, rows: Integers, owners: Integers, trained_on: bool, plan: Plan
) -> dict[str, Tensor]:
    if not len(rows):
        return {}
    count = min(_MOST_SAMPLES, 1 + _MOST_BYTES // samples.sample_bytes)
    chosen = np.random.default_rng(plan.federation.seed).permutation(len(rows))[:count]
    about = {"owners": torch.from_numpy(owners[chosen]), "trained_on": torch.tensor(trained_on)}
    return as_truth(samples[rows[chosen]].whole(), plan.spec.text_length) | about
