"""Threads that each train a chunk of their own.

Small operators gain little from a second core, and a core's cache holds one chunk best.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import numpy as np
import torch

from fedsim.core.randomness import Integers
from fedsim.training.trainer import Trainer

_Result = TypeVar("_Result")
# Side by side, the strategy's own work is shared too, which is worth some idling in the kernels.
_IDLING_ALLOWED = 1.15


class ChunkThreads:
    def __init__(self, new_trainer: Callable[[], Trainer]) -> None:
        self.trainer = new_trainer()
        """That of the calling thread."""
        self._new_trainer = new_trainer
        self._trainers: list[Trainer] = []
        self._idle: SimpleQueue[Trainer] = SimpleQueue()
        alone = not self.trainer.model.traits.is_thread_safe or self.trainer.device.type != "cpu"
        self._threads = (
            1 if alone or not self.trainer.backend.shares_cores else torch.get_num_threads()
        )
        self._pool = ThreadPoolExecutor(self._threads, "fedsim-chunk", _use_one_core)

    @contextmanager
    def map(
        self, work: Callable[[Trainer, Integers], _Result], clients: Integers
    ) -> Iterator[Iterator[_Result]]:
        """The results of `Trainer.chunks` in order. No thread is at work when the block ends."""
        chunks = self.trainer.chunks(clients)
        if not self._is_faster_side_by_side(clients, chunks):
            yield (work(self.trainer, chunk) for chunk in chunks)
            return
        while len(self._trainers) < min(self._threads, len(chunks)):
            self._trainers.append(self._new_trainer() if self._trainers else self.trainer)
            self._idle.put(self._trainers[-1])
        threads = torch.get_num_threads()
        futures = [self._pool.submit(self._run, work, chunk) for chunk in chunks][::-1]

        def results() -> Iterator[_Result]:
            while futures:
                yield futures[-1].result()
                futures.pop()

        torch.set_num_threads(1)  # or this thread's idle helpers would spin on the others' cores
        try:
            yield results()
        finally:
            wait([future for future in futures if not future.cancel()])
            torch.set_num_threads(threads)

    def _is_faster_side_by_side(self, clients: Integers, chunks: list[Integers]) -> bool:
        """Among unequal clients, the first chunk may hold nearly all the samples."""
        if self._threads == 1 or 2 * len(chunks) <= self._threads:
            return False
        if not self.trainer.backend.deals_out_clients:
            return True
        _, sizes = self.trainer.data.locate(clients)
        in_turn = sum(self._duration(sizes[chunk]) for chunk in chunks)
        side_by_side = self._duration(np.array([sizes[chunk].sum() for chunk in chunks]))
        return side_by_side <= _IDLING_ALLOWED * in_turn

    def _duration(self, samples: Integers) -> float:
        """The least for jobs of so many samples, each on one thread."""
        return max(float(samples.max()), float(samples.sum()) / self._threads)

    def _run(self, work: Callable[[Trainer, Integers], _Result], chunk: Integers) -> _Result:
        trainer = self._idle.get()
        try:
            return work(trainer, chunk)
        finally:
            self._idle.put(trainer)


def _use_one_core() -> None:
    torch.get_num_threads()  # PyTorch sets a thread up at its first call, which would undo the next
    torch.set_num_threads(1)
