"""A run's samples on a device whose data grows, is reordered, or loses rows."""

import numpy as np
import pytest
import torch

from fedsim.core.errors import RefusalError
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.reader import Reader
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import Samples
from fedsim.deploy.run_rows import RunRows


def in_memory(values):
    return Samples(torch.tensor(values)[:, None].float(), torch.zeros(len(values)))


def lazy(values):
    reader = Reader([(torch.tensor([float(v)]), torch.tensor(0.0)) for v in values], Collation())
    return LazySamples(reader, np.arange(len(values)), torch.zeros(len(values)), 4, checksum=1)


def chosen(folder, size, store, values, random):
    """As a device reads them: in any order, and split at random."""
    samples = store(random.permutation(values).tolist())
    rows = RunRows(folder, size, stamp=0)
    splits = rows.choose(
        {"train": samples[len(values) // 4 :], "test": samples[: len(values) // 4]}
    )
    rows.store(len(splits["train"]))
    return {name: own.whole().inputs[:, 0].int().tolist() for name, own in splits.items()}


@pytest.mark.parametrize("store", [in_memory, lazy])
@pytest.mark.parametrize("seed", range(3))
def test_a_sample_keeps_its_place_and_its_split(store, seed, tmp_path):
    random = np.random.default_rng(seed)
    old, new = random.integers(30, size=40).tolist(), random.integers(20, 60, size=20).tolist()
    first = chosen(tmp_path, None, store, old, random)
    assert chosen(tmp_path, 30, store, old + new, random) == first
    grown = chosen(tmp_path, None, store, old + new, random)
    assert sorted(grown["train"] + grown["test"]) == sorted(old + new)
    assert {split: grown[split][: len(own)] for split, own in first.items()} == first
    assert chosen(tmp_path, 30, store, old + new, random) == first  # the server did not take them
    fewer = [value for value in old + new if value != first["train"][0]]
    with pytest.raises(RefusalError, match="no longer has all the samples"):
        chosen(tmp_path, 30, store, fewer, random)
    shrunk = chosen(tmp_path, None, store, fewer, random)
    assert shrunk["train"] == [value for value in grown["train"] if value != first["train"][0]]
