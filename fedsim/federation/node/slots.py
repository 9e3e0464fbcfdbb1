"""Numbered rows of named tensors: in memory up to a budget, and beyond it in a temporary file."""

import errno
import heapq
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from io import FileIO

import numpy as np
import torch
from torch import Tensor

from fedsim.core.randomness import Integers
from fedsim.core.storage.disk_space import writing_to_scratch

_SPILLED = "the clients' state beyond runtime.state_megabytes"


class Slots:
    """Threads may read and write different slots at once."""

    def __init__(self, like: dict[str, Tensor], most: int, budget: int) -> None:
        """At most `most` rows are in use at a time, and `budget` bytes of them in memory."""
        self._like = like
        self.row_bytes = sum(value.nbytes for value in like.values())
        self._in_memory = min(most, budget // max(self.row_bytes, 1))
        # The system gives these pages only when they are first written.
        self._memory = {name: v.new_empty(self._in_memory, *v.shape) for name, v in like.items()}
        self._used = 0
        self._free: list[int] = []
        self._lock = threading.Lock()

    def take(self, count: int) -> Integers:
        """The lowest free slots, so that memory is used before the disk."""
        with self._lock:
            reused = [heapq.heappop(self._free) for _ in range(min(count, len(self._free)))]
            first, self._used = self._used, self._used + count - len(reused)
            if self._used > self._in_memory:
                _ = self._file
            return np.concatenate([np.array(reused, np.int64), np.arange(first, self._used)])

    def release(self, slots: Integers) -> None:
        for slot in slots.tolist():
            heapq.heappush(self._free, slot)

    def release_all(self) -> None:
        self._used, self._free = 0, []

    def read(self, slots: Integers) -> dict[str, Tensor]:
        """Slot -1 holds the row that `like` gave."""
        held = (slots >= 0) & (slots < self._in_memory)
        if held.all():
            return {n: v.index_select(0, torch.from_numpy(slots)) for n, v in self._memory.items()}
        rows = {name: v.expand(len(slots), *v.shape).clone() for name, v in self._like.items()}
        for name, values in rows.items():
            values[np.flatnonzero(held)] = self._memory[name][slots[held]]
        for row in np.flatnonzero(slots >= self._in_memory).tolist():
            with self._at(slots[row]) as file:
                for part in _bytes_of(rows, row):
                    file.readinto(part)
        return rows

    def write(self, slots: Integers, rows: dict[str, Tensor]) -> None:
        rows = {n: rows[n].detach().to(like).contiguous() for n, like in self._like.items()}
        held = slots < self._in_memory
        for name, values in rows.items():
            own = values if held.all() else values[np.flatnonzero(held)]
            self._memory[name].index_copy_(0, torch.from_numpy(slots[held]), own)
        for row in np.flatnonzero(~held).tolist():
            with writing_to_scratch(_SPILLED), self._at(slots[row]) as file:
                if sum(map(file.write, _bytes_of(rows, row))) < self.row_bytes:
                    raise OSError(errno.ENOSPC, "written only in part")

    @contextmanager
    def _at(self, slot: int) -> Iterator[FileIO]:
        with self._lock:
            self._file.seek((int(slot) - self._in_memory) * self.row_bytes)
            yield self._file

    @cached_property
    def _file(self) -> FileIO:
        with writing_to_scratch(_SPILLED) as root:
            return tempfile.TemporaryFile(buffering=0, dir=root)


def _bytes_of(rows: dict[str, Tensor], row: int) -> list[memoryview]:
    arrays = (values.numpy()[row : row + 1] for values in rows.values())
    return [array.reshape(-1).view(np.uint8).data for array in arrays]
