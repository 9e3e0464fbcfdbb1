"""Threads that each train a chunk of their own.

Small operators gain little from a second core, and a core's cache holds one chunk best.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from queue import SimpleQueue
from typing import TypeVar

import torch

from fedsim.training.trainer import Trainer

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")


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
        self, work: Callable[[Trainer, _Job], _Result], jobs: Sequence[_Job]
    ) -> Iterator[Iterator[_Result]]:
        """The results in the order of `jobs`. No thread is still at work when the block ends."""
        if self._threads == 1 or 2 * len(jobs) <= self._threads:
            yield (work(self.trainer, job) for job in jobs)
            return
        while len(self._trainers) < min(self._threads, len(jobs)):
            self._trainers.append(self._new_trainer() if self._trainers else self.trainer)
            self._idle.put(self._trainers[-1])
        threads = torch.get_num_threads()
        futures = [self._pool.submit(self._run, work, job) for job in jobs][::-1]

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

    def _run(self, work: Callable[[Trainer, _Job], _Result], job: _Job) -> _Result:
        trainer = self._idle.get()
        try:
            return work(trainer, job)
        finally:
            self._idle.put(trainer)


def _use_one_core() -> None:
    torch.get_num_threads()  # PyTorch sets a thread up at its first call, which would undo the next
    torch.set_num_threads(1)
