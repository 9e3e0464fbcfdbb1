"""Reading batches from a `Dataset`, with its random transforms seeded."""

import copy
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch

from fedsim.core.errors import InputError, explain
from fedsim.core.randomness import (
    GLOBAL_GENERATORS_LOCK,
    borrowed_global_generators,
    hashed,
    seed_global_generators,
)
from fedsim.data.lazy.collation import Collation
from fedsim.data.lazy.loader import Loader
from fedsim.data.samples import Collated, Request

_CPU = torch.device("cpu")


class MapStyle(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass
class Reader:
    dataset: MapStyle
    collation: Collation
    split: str = "training"
    is_random: bool = False
    is_large: bool = False
    """Whether it is worth loading in other processes."""
    reopen: Callable[[], MapStyle] | None = None
    """Makes the `Dataset` anew on another machine, in place of sending it there."""
    _loader: Loader[Request, Collated] | None = field(default=None, repr=False)

    def sample(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except InputError:
            raise
        except Exception as error:
            raise InputError(
                f"data.name: {self.split} sample {index} failed to load: {explain(error)}. Correct "
                "or remove it."
            ) from error

    def start_loading(self) -> None:
        if self.is_large and self._loader is None and hasattr(os, "fork"):
            self._loader = Loader(copy.copy(self)._read)  # no cycle, so it ends with this reader

    def batches(self, requests: Iterable[Request]) -> Iterator[Collated]:
        """Their rows are the `Dataset`'s indices."""
        if self._loader is not None:
            return self._loader.map(requests)
        return map(self._read_here, requests)

    def _read_here(self, request: Request) -> Collated:
        with GLOBAL_GENERATORS_LOCK, borrowed_global_generators(_CPU):
            return self._read(request)

    def _read(self, request: Request) -> Collated:
        rows, samples = request.rows, []
        seeds = hashed(0, "sample", rows) if request.seeds is None else request.seeds
        for index, seed in zip(rows.tolist(), seeds.tolist(), strict=True):
            if self.is_random:
                seed_global_generators(seed, _CPU)
            samples.append(self.sample(index))
        return self.collation(samples)

    def __copy__(self) -> "Reader":
        return Reader(**vars(self))

    def __getstate__(self) -> dict[str, Any]:
        elsewhere = {"dataset": None, "expected": self._fingerprint()} if self.reopen else {}
        return vars(self) | {"_loader": None} | elsewhere

    def __setstate__(self, state: dict[str, Any]) -> None:
        expected = state.pop("expected", None)
        vars(self).update(state)
        if self.reopen is not None:
            self.dataset = self.reopen()
            if self._fingerprint() != expected:
                raise InputError(
                    "data.name: a worker got other samples from the function than the driver did. "
                    "Give every machine the same files, and seed what shuffles them."
                )

    def _fingerprint(self) -> tuple[int, int]:
        size = len(self.dataset)
        rows = torch.linspace(0, size - 1, 8, dtype=torch.float64).long().numpy()
        return size, crc_of(self._read_here(Request(rows)))


def crc_of(batch: Collated, start: int = 0) -> int:
    for values in batch.leaves():
        start = zlib.crc32(
            values.detach().flatten().contiguous().view(torch.uint8).numpy().data, start
        )
    return start
