"""Which of a device's samples a run uses, and in which split, whatever is added to the data later.

Only a digest of each sample is stored, so a sample that the owner deletes is gone from the device.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedsim.core.errors import RefusalError
from fedsim.core.randomness import Integers
from fedsim.core.storage.tensor_files import load_tensors, save_tensors
from fedsim.core.tensor_groups import flatten, group
from fedsim.data.lazy.store import LazySamples
from fedsim.data.samples import Request, Samples, SampleStore

Splits = dict[str, SampleStore]
"""With "train" first."""

CHANGED = (
    "it no longer has all the samples that the run trains on. Put them back, or start a new run"
)


def stamp_of(data: Path) -> int:
    """A number that changes whenever a file at or under `data` does."""
    digest = hashlib.blake2b(digest_size=7)
    for path in sorted(data.rglob("*")) if data.is_dir() else [data]:
        with suppress(OSError):  # it may be gone already
            facts = path.stat()
            digest.update(
                f"{path.name} {facts.st_size} {facts.st_mtime_ns}".encode(errors="replace")
            )
    return int.from_bytes(digest.digest())


class RunRows:
    """A file for each number of samples that the server may have on its roster."""

    def __init__(self, folder: Path, size: int | None, stamp: int) -> None:
        """With `size`, the samples are those that gave it. Without, new ones are taken in."""
        self._folder, self._size, self._chosen = folder, size, dict[str, Integers]()
        stored = sorted(
            folder.glob(f"rows/{size or '*'}.safetensors"), key=lambda p: p.stat().st_mtime
        )
        tensors = load_tensors(stored[-1], "Restore it from a copy.") if stored else {}
        self._earlier = {split: ids.numpy() for split, ids in group(tensors, "split").items()}
        self.stamp = int(tensors["stamp"]) if stored and size else stamp
        """That of the data when these samples were chosen."""
        self.waiting = 0
        """How many new samples were left out."""

    @property
    def are_known(self) -> bool:
        return bool(self._earlier)

    def choose(self, fresh: Splits) -> Splits:
        """A sample stays in its split, or the model would be tested on what it was trained on."""
        pooled = {name: own for name, own in fresh.items() if _can_join(own, fresh["train"])}
        found = np.concatenate([_digests(own) for own in pooled.values()])
        ids = _numbered(found)
        split_of = np.repeat(list(pooled), [len(own) for own in pooled.values()])
        if not self._earlier:
            self._chosen = {split: ids[split_of == split] for split in pooled}
            return fresh
        is_new = ~np.isin(ids, np.concatenate(list(self._earlier.values())))
        needs_all = self._size is not None or _is_random(fresh["train"])
        if needs_all and not np.isin(self._earlier["train"], ids).all():
            raise RefusalError(CHANGED)
        if self._size is not None:
            self.waiting, is_new = int(is_new.sum()), np.zeros_like(is_new)
        order, pool, chosen = np.argsort(ids), _joined(list(pooled.values())), dict(fresh)
        for split in pooled:
            earlier = self._earlier.get(split, ids[:0])
            kept = order[np.searchsorted(ids, earlier[np.isin(earlier, ids)], sorter=order)]
            rows = np.concatenate([kept, np.flatnonzero(is_new & (split_of == split))])
            self._chosen[split], chosen[split] = ids[rows], pool[rows]
        return {split: own for split, own in chosen.items() if len(own) or split == "train"}

    def store(self, size: int) -> None:
        if self._size not in (None, size):
            raise RefusalError(CHANGED)
        if self._size is None or not self._earlier:
            (self._folder / "rows").mkdir(parents=True, exist_ok=True)
            tensors = flatten(split={s: torch.from_numpy(ids) for s, ids in self._chosen.items()})
            tensors["stamp"] = torch.tensor(self.stamp)
            save_tensors(self._folder / "rows" / f"{size}.safetensors", tensors)


def forget_all_but(folder: Path, size: int) -> None:
    """Call when the server has shown that it counts so many samples."""
    for path in folder.glob("rows/*.safetensors"):
        if path.stem != str(size):
            path.unlink()


def _can_join(store: SampleStore, train: SampleStore) -> bool:
    """If not, it is a test set of its own, whose samples never come to be in another split."""
    if isinstance(store, LazySamples) and isinstance(train, LazySamples):
        return store.reader.dataset is train.reader.dataset
    if isinstance(store, Samples) and isinstance(train, Samples):
        pairs = zip(store.tensors, train.tensors, strict=True)
        return all((a.shape[1:], a.dtype) == (b.shape[1:], b.dtype) for a, b in pairs)
    return False


def _joined(stores: list[SampleStore]) -> SampleStore:
    if lazy := [store for store in stores if isinstance(store, LazySamples)]:
        indices = np.concatenate([store.indices for store in lazy])
        return replace(lazy[0], indices=indices, known_labels=torch.cat([s.labels for s in lazy]))
    return Samples(*map(torch.cat, zip(*(s.in_memory().tensors for s in stores), strict=True)))


def _is_random(store: SampleStore) -> bool:
    """Then only a sample's place and its label tell it, and new ones must come at the end."""
    return isinstance(store, LazySamples) and store.reader.is_random


def _digests(store: SampleStore) -> Integers:
    rows: Iterable[bytes]
    if isinstance(store, LazySamples) and _is_random(store):
        pairs = zip(store.indices, store.labels.numpy(), strict=True)
        rows = (index.tobytes() + label.tobytes() for index, label in pairs)
    elif isinstance(store, LazySamples):
        # One at a time, so that no sample is padded to its neighbours.
        batches = store.batches(Request(row) for row in np.arange(len(store))[:, None])
        rows = (b"".join(map(_bytes, one.leaves())) for one in batches)
    else:
        inputs, targets = (values.numpy() for values in store.in_memory().tensors)
        rows = (x.tobytes() + y.tobytes() for x, y in zip(inputs, targets, strict=True))
    digests = b"".join(hashlib.blake2b(row, digest_size=8).digest() for row in rows)
    return np.frombuffer(digests, "<i8")


def _bytes(values: Tensor) -> bytes:
    return values.numpy().tobytes()


def _numbered(digests: Integers) -> Integers:
    """Equal samples are told apart by how many of them came before."""
    order = np.argsort(digests, kind="stable")
    ordered, ids = digests[order], np.empty_like(digests)
    repeats = np.arange(len(order)) - np.searchsorted(ordered, ordered)
    ids[order] = ordered ^ (repeats << 32)
    return ids
