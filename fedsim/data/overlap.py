"""Noticing that the samples which a data function gives the server are its test samples."""

from collections.abc import Mapping

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.named_sets import SERVER
from fedsim.data.samples import Collated, Request, SampleStore

_MOST_TRAINING_SAMPLES = 10_000
_COINCIDENCES = 3


def require_apart_from_test_sets(held_out: Mapping[str, SampleStore], train: SampleStore) -> None:
    """Only inputs count, since samples for distillation often have made-up targets."""
    own = _inputs(held_out[SERVER])
    for split in sorted(held_out.keys() - {SERVER, "validation"}):
        test = _inputs(held_out[split])
        if (common := int(np.isin(own, test).sum())) <= _COINCIDENCES:
            continue
        # Where inputs take few values they meet by chance, and the training samples show how often.
        some = _inputs(train[:: 1 + len(train) // _MOST_TRAINING_SAMPLES])
        if common > 2 * len(own) * np.isin(some, test).mean() + _COINCIDENCES:
            raise InputError(
                f'data.name: {common:,} inputs under "server" are also in the set "{split}", so '
                "the model would be tested on what it has learnt from. Give the server other "
                "samples, or set data.server_fraction."
            )


def _inputs(store: SampleStore) -> list[int]:
    """A hash of each sample's. They are read one by one, as a batch may be padded."""
    return list(map(_hash, store.batches(map(Request, np.arange(len(store))[:, None]))))


def _hash(sample: Collated) -> int:
    *inputs, _ = sample.leaves()
    return hash(tuple(values.float().numpy().tobytes() for values in inputs))
