"""Whole runs as Ray tasks."""

import logging
import pickle
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.exceptions import OutOfMemoryError, RayError

from fedsim.core.errors import RunError
from fedsim.runtimes.ray.cluster import survey
from fedsim.runtimes.ray.import_path import ImportPath
from fedsim.runtimes.ray.placement import PLACEMENT_SECONDS, Placement

logger = logging.getLogger(__name__)

_SURVEY_SECONDS = 10

_Key = TypeVar("_Key")


def _perform(work: bytes, threads: int, import_path: ImportPath) -> Any:
    import torch

    import_path.install()
    torch.set_num_threads(threads)
    return pickle.loads(work)()


def as_tasks(
    works: Iterator[tuple[_Key, bytes]], plan: Placement
) -> Iterator[tuple[_Key, Callable[[], Any]]]:
    """Run packed functions, taking each from `works` only when a worker is free for it.

    What is yielded returns the function's result, or raises `RunError` if it was lost.
    """
    # A process keeps the GPU that it first used. Told of GPUs here, and not in `options`, Ray ends
    # a worker after one task.
    task = ray.remote(num_cpus=plan.cpus, num_gpus=plan.gpus, max_retries=1)(_perform)
    running: dict[Any, _Key] = {}
    import_path = ray.put(ImportPath.of_this_process())

    def first_done() -> tuple[_Key, Callable[[], Any]]:
        done = _first_of(list(running), plan)
        return running.pop(done), lambda: _result(done)

    try:
        for key, work in works:
            running[task.remote(work, plan.cpus, import_path)] = key
            if len(running) == plan.workers:
                yield first_done()
        while running:
            yield first_done()
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _first_of(calls: list[Any], plan: Placement) -> Any:
    """Ray itself would keep a task that no machine can hold for ever."""
    stranded_since = None
    while not (done := ray.wait(calls, timeout=_SURVEY_SECONDS)[0]):
        if survey().can_place(plan):
            stranded_since = None
        elif stranded_since is None:
            stranded_since = time.monotonic()
            logger.info("Waiting for a machine with room for a run of %d CPUs.", plan.cpus)
        elif time.monotonic() - stranded_since > PLACEMENT_SECONDS:
            raise RunError(
                f"For {PLACEMENT_SECONDS} s no machine of the cluster could hold a run. Run the "
                "sweep again, and it will fit the missing runs to the machines that are left."
            )
    return done[0]


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except OutOfMemoryError as error:
        raise RunError("A Ray worker ran out of memory twice. Lower runtime.workers.") from error
    except RayError as error:
        raise RunError(
            "A Ray worker failed. Every machine needs this version of fedsim and the packages "
            f"that your files import.\n{error}"
        ) from error
