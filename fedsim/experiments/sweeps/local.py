"""A sweep's cells on this machine's cores, in worker processes, so that a crash ends only one.

A worker takes one cell after another, and keeps its data and kernels between them. It is replaced
once it has run code of the user's, whose state must not pass from one cell to the next.
"""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait

import torch

from fedsim.core import user_code
from fedsim.data.lazy.loader import exit_with_parent
from fedsim.data.reuse import reusing_data
from fedsim.experiments.sweeps.jobs import Job, JobOutcome, attempt


class _Worker:
    def __init__(self, threads: int) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])  # PyTorch is then imported once for all of them
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_work, args=(threads, dict(os.environ), theirs))
        self.process.start()
        theirs.close()

    def begin(self, job: Job) -> None:
        with suppress(OSError):  # if it has died, `outcome` says so
            self.pipe.send(job)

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


def in_processes(jobs: list[Job], workers: int, threads: int) -> Iterator[tuple[Job, JobOutcome]]:
    waiting = jobs[::-1]
    running: dict[object, tuple[Job, _Worker]] = {}

    def assign(worker: _Worker) -> None:
        running[worker.pipe] = waiting[-1], worker
        worker.begin(waiting.pop())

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
    os.setpgid(0, 0)  # Ctrl-C comes from the sweep alone: a second signal would skip the checkpoint
    os.environ.clear()
    os.environ.update(environment)
    exit_with_parent()
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt, EOFError, BrokenPipeError), reusing_data():
        goes_on = True
        while goes_on:
            outcome = attempt(pipe.recv().run)
            goes_on = outcome.error is None and not user_code.has_run()
            pipe.send((outcome, goes_on))
