"""A sweep's cells on this machine's cores, in worker processes, so that a crash ends only one.

A worker takes one cell after another, and keeps its data and kernels between them. It is replaced
once it has run code of the user's, whose state must not pass from one cell to the next.
"""

import logging
import multiprocessing
import os
import pickle
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection, wait
from types import ModuleType
from typing import Any

import torch

from fedsim.core import user_code
from fedsim.core.errors import InputError
from fedsim.data.lazy.loader import exit_with_parent
from fedsim.data.reuse import reusing_data
from fedsim.experiments.sweeps.jobs import Job, JobOutcome, Work, attempt
from fedsim.runtimes.shipping import pack

logger = logging.getLogger(__name__)

# Each takes up to seconds to import, and can be forked from afterwards.
_SLOW_LIBRARIES = ("pandas", "scipy.stats", "sklearn.model_selection", "sklearn", "torchvision")


def can_be_sent(objects: object) -> bool:
    try:
        pack(objects)
    except InputError as error:
        logger.warning(
            "The runs go one at a time, since an object cannot be copied to another process (%s).",
            error.__cause__,
        )
        return False
    return True


def _context() -> Any:
    if "forkserver" not in multiprocessing.get_all_start_methods():
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_shared_imports())
    return context


def _shared_imports() -> list[str]:
    """Made once for all workers, of which a sweep with the user's code has one for each cell."""
    of_her_files = [name for name in _SLOW_LIBRARIES if name in sys.modules]
    # PyTorch imports SymPy when the capture of a step first takes an operator apart.
    return [__name__, *of_her_files, *["sympy"] * user_code.has_run()]


class _Worker:
    def __init__(self, threads: int) -> None:
        context = _context()
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(threads, dict(os.environ), theirs))
        # A new process imports the main module, and would so run a user's script once more.
        main, sys.modules["__main__"] = sys.modules["__main__"], ModuleType("__main__")
        try:
            self.process.start()
        finally:
            sys.modules["__main__"] = main
        theirs.close()

    def begin(self, job: Job, work: Work) -> None:
        with suppress(OSError):  # if it has died, `outcome` says so
            self.pipe.send_bytes(pack((job, work)))

    def outcome(self) -> tuple[JobOutcome, bool]:
        """That of its job, and whether it can take another."""
        with suppress(EOFError, OSError):
            answer: tuple[JobOutcome, bool] = self.pipe.recv()
            return answer
        self.process.join()
        code = self.process.exitcode
        return JobOutcome(
            f"Its process ended with the code {code}. It may have run out of memory."
        ), False

    def dismiss(self) -> None:
        self.pipe.close()
        self.process.join()


def in_processes(
    jobs: list[Job], work: Work, workers: int, threads: int
) -> Iterator[tuple[Job, JobOutcome]]:
    waiting = jobs[::-1]
    running: dict[object, tuple[Job, _Worker]] = {}

    def assign(worker: _Worker) -> None:
        running[worker.pipe] = waiting[-1], worker
        worker.begin(waiting.pop(), work)

    try:
        while waiting or running:
            while waiting and len(running) < workers:
                assign(_Worker(threads))
            for ready in wait([worker.pipe for _, worker in running.values()]):
                job, worker = running.pop(ready)
                outcome, goes_on = worker.outcome()
                if goes_on and waiting:
                    assign(worker)
                else:
                    worker.dismiss()
                yield job, outcome
    finally:
        for _, worker in running.values():
            worker.process.terminate()  # it checkpoints
        for _, worker in running.values():
            worker.dismiss()


def _work(threads: int, environment: dict[str, str], pipe: Connection) -> None:
    if hasattr(os, "setpgid"):
        os.setpgid(0, 0)  # Ctrl-C comes from the sweep alone, as a second would skip the checkpoint
    os.environ.clear()
    os.environ.update(environment)
    exit_with_parent()
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError), reusing_data():
        goes_on = True
        while goes_on:
            job, work = pickle.loads(pipe.recv_bytes())
            outcome = attempt(partial(work, job))
            goes_on = outcome.error is None and not (user_code.has_run() or job.request.live)
            pipe.send((outcome, goes_on))
