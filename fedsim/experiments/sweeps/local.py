"""A sweep's cells on this machine's cores, each in a process, so that a crash ends only one."""

import multiprocessing
import os
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from fedsim.data.lazy.loader import exit_with_parent
from fedsim.experiments.sweeps.jobs import Job, JobOutcome, attempt


def in_processes(jobs: list[Job], workers: int, threads: int) -> Iterator[tuple[Job, JobOutcome]]:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__])  # PyTorch is then imported once for all of them
    waiting = jobs[::-1]
    running: dict[Any, tuple[Job, BaseProcess]] = {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job, (answer, pipe) = waiting.pop(), context.Pipe(duplex=False)
                started = context.Process(target=_work, args=(job, threads, dict(os.environ), pipe))
                started.start()
                running[answer] = job, started
                pipe.close()
            for ready in wait(list(running)):
                yield _collect(ready, *running.pop(ready))
    finally:
        for _, process in running.values():
            process.terminate()  # it checkpoints
        for _, process in running.values():
            process.join()


def _collect(answer: Any, job: Job, process: BaseProcess) -> tuple[Job, JobOutcome]:
    outcome = None
    with answer, suppress(EOFError):
        outcome = answer.recv()
    process.join()
    lost = f"Its process ended with the code {process.exitcode}. It may have run out of memory."
    return job, outcome or JobOutcome(lost)


def _work(job: Job, threads: int, environment: dict[str, str], pipe: Connection) -> None:
    os.setpgid(0, 0)  # Ctrl-C comes from the sweep alone: a second signal would skip the checkpoint
    os.environ.clear()
    os.environ.update(environment)
    exit_with_parent()
    torch.set_num_threads(threads)
    with suppress(KeyboardInterrupt):
        pipe.send(attempt(job.run))
