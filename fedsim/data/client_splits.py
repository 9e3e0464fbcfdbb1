"""Each client's own held-out samples, on which the model that serves it is scored."""

import logging
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.randomness import Integers, hashed
from fedsim.data.dataset import Dataset, mention_random_transforms
from fedsim.data.samples import ClientData

logger = logging.getLogger(__name__)


def with_supplied_parts(
    data: Dataset, owners: Integers, clients: int, splits: Collection[str]
) -> Dataset:
    """Give the clients their own samples of these `splits`, where the data says whose each is.

    The server keeps them too, and also those of clients that have no training samples.
    """
    trainers, parts = np.unique(owners), {}
    for split, named in data.held_owners.items():
        if split not in splits:
            continue
        rows = np.flatnonzero(np.isin(named, trainers))
        if len(rows):
            held = data.held_out[split]
            own = held if len(rows) == len(held) else held[rows]
            parts[split] = ClientData.from_owners(own, named[rows], clients)
        if 0 < len(rows) < len(named):
            logger.warning(
                "%s of the %s %s samples belong to no client that trains, and so are left out of "
                "the personal_ metrics.",
                *(f"{len(named) - len(rows):,}", f"{len(named):,}", split),
            )
    held_owners = {split: data.held_owners[split] for split in parts}
    return replace(data, by_client=data.by_client | parts, held_owners=held_owners)


def without_supplied_parts(data: Dataset) -> Dataset:
    by_client = {s: part for s, part in data.by_client.items() if s not in data.held_owners}
    return replace(data, by_client=by_client, held_owners={})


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
