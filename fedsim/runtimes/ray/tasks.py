"""Whole runs as Ray tasks."""

import pickle
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import ray
from ray.exceptions import RayError

from fedsim.core.errors import RunError
from fedsim.runtimes.ray.cluster import Plan

_Key = TypeVar("_Key")


def _perform(work: bytes, threads: int) -> Any:
    import torch

    torch.set_num_threads(threads)
    return pickle.loads(work)()


def as_tasks(
    works: Iterator[tuple[_Key, bytes]], plan: Plan
) -> Iterator[tuple[_Key, Callable[[], Any]]]:
    """Run packed functions, taking each from `works` only when a worker is free for it.

    What is yielded returns the function's result, or raises `RunError` if it was lost.
    """
    task = ray.remote(_perform).options(num_cpus=plan.cpus, num_gpus=plan.gpus, max_retries=1)
    running: dict[Any, _Key] = {}

    def first_done() -> tuple[_Key, Callable[[], Any]]:
        (done,), _ = ray.wait(list(running))
        return running.pop(done), lambda: _result(done)

    try:
        for key, work in works:
            running[task.remote(work, plan.cpus)] = key
            if len(running) == plan.workers:
                yield first_done()
        while running:
            yield first_done()
    finally:
        for unfinished in running:
            ray.cancel(unfinished, force=True)


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        raise RunError(
            "A Ray worker failed. Every machine needs this version of fedsim and the packages "
            f"that your files import.\n{error}"
        ) from error
