"""Processes that load batches while this one trains.

PyTorch's `DataLoader` follows one sampler, while here several threads each ask for their own
batches. It also needs shared memory, of which a container has little.
"""

import multiprocessing
import os
import pickle
import signal
import stat
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from pathlib import Path
from typing import Generic, TypeVar

import torch

from fedsim.core.errors import RunError

_Job = TypeVar("_Job")
_Result = TypeVar("_Result")
_MOST_PROCESSES = 8
_OPEN_FILES = Path("/proc/self/fd")
_work: list[Callable[..., object]] = []


class Loader(Generic[_Job, _Result]):
    """Its processes are forks of this one, and end with it or when it is dropped."""

    def __init__(self, work: Callable[[_Job], _Result]) -> None:
        count = min(torch.get_num_threads(), _MOST_PROCESSES)
        self._ahead = count + 1
        context, arguments = multiprocessing.get_context("fork"), (work, _read_positions())
        self._pool = ProcessPoolExecutor(count, context, _begin, arguments)
        self._pool.submit(int).result()  # forks now, while no other thread of ours holds a lock

    def map(self, jobs: Iterable[_Job]) -> Iterator[_Result]:
        pending: deque[Future[bytes]] = deque()
        try:
            for job in jobs:
                pending.append(self._pool.submit(_perform, job))
                if len(pending) > self._ahead:
                    yield pickle.loads(pending.popleft().result())
            while pending:
                yield pickle.loads(pending.popleft().result())
        except BrokenProcessPool as error:
            raise RunError(
                "A process that loads the data ended. The Dataset may have crashed it, or it ran "
                "out of memory."
            ) from error


def exit_with_parent() -> None:
    """Make this child process end when its parent does, even by SIGKILL."""

    def watch() -> None:
        parent = multiprocessing.parent_process()
        assert parent is not None
        parent.join()
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _read_positions() -> dict[Path, int]:
    """Of the files that are open only for reading, such as a `Dataset`'s archive."""
    positions = {}
    for link in _OPEN_FILES.glob("*"):
        with suppress(OSError):
            if link.is_file() and not link.lstat().st_mode & stat.S_IWUSR:
                positions[link] = os.lseek(int(link.name), 0, os.SEEK_CUR)
    return positions


def _begin(work: Callable[..., object], positions: dict[Path, int]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which checkpoints
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    exit_with_parent()
    torch.set_num_threads(1)
    # A fork shares each file's position with its parent, and would read the other's bytes.
    for link, position in positions.items():
        with suppress(OSError), link.open("rb", buffering=0) as own:
            own.seek(position)
            os.dup2(own.fileno(), int(link.name))
    _work.append(work)


def _perform(job: object) -> bytes:
    return pickle.dumps(_work[0](job))  # as bytes, which keeps tensors out of shared memory
