"""Holding out some of each client's own samples, on which the model that serves it is scored."""

from dataclasses import replace

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, hashed
from fedsim.data.dataset import Dataset, mention_random_transforms
from fedsim.data.samples import ClientData


def hold_out_by_client(
    data: Dataset, owners: Integers, clients: int, fractions: dict[str, float], seed: int
) -> tuple[Dataset, Integers]:
    """The data with a part of each client's samples for each of `fractions`, and the owners of the
    rest. A client gives at least one sample to a part, but never its last one.
    """
    for split, fraction in fractions.items():
        sizes = np.bincount(owners, minlength=clients)
        counts = np.minimum(np.maximum(np.floor(fraction * sizes + 0.5), 1), sizes - 1)
        order = np.lexsort((hashed(seed, f"client {split}", np.arange(len(owners))), owners))
        ranks = np.arange(len(owners)) - np.repeat(sizes.cumsum() - sizes, sizes)
        is_held = ranks < np.repeat(counts, sizes)
        held, rest = np.sort(order[is_held]), np.sort(order[~is_held])
        if not len(held):
            raise InputError(
                f"partition.{split}_fraction: no client has a sample to spare. Use fewer clients, "
                "or set it to 0."
            )
        mention_random_transforms(data.train, f"clients' {split}", "use data.augment instead")
        part = {split: ClientData.from_owners(data.train[held], owners[held], clients)}
        data = replace(data, train=data.train[rest], groups=None, by_client=data.by_client | part)
        owners = owners[rest]
    return data, owners
