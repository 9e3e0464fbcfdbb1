"""A sweep's cells one after another in its own process, each as if no other had run before.

The user's files are run anew for each cell. Her objects cannot be, so they are watched: once a
cell has changed one, as by drawing from a generator that it uses, each cell that needs it goes to
a new process, with a copy from before the first cell.
"""

import pickle
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fedsim.core import user_code
from fedsim.core.errors import InputError, abridge
from fedsim.experiments.runs.fingerprints import describe_object
from fedsim.experiments.sweeps.jobs import Job, JobOutcome, Work, attempt
from fedsim.experiments.sweeps.live_objects import checksums_with_weights
from fedsim.experiments.sweeps.local import in_processes
from fedsim.runtimes.shipping import pack


@dataclass(frozen=True)
class _Copy:
    """An object as it once was. It turns into that object in the process that it is sent to."""

    packed: bytes

    def __reduce__(self) -> tuple[Any, tuple[bytes]]:
        return pickle.loads, (self.packed,)


def in_turn(jobs: list[Job], work: Work) -> Iterator[tuple[Job, JobOutcome]]:
    copies: dict[int, _Copy] = {}
    for value in {id(v): v for job in jobs[1:] for v in _watched(job).values()}.values():
        with suppress(InputError):
            copies[id(value)] = _Copy(pack(value))
    for number, job in enumerate(jobs):
        if not (number and (changed := _changed_objects(job))):
            with user_code.fresh_modules():
                outcome = attempt(partial(work, job))
        else:
            outcome = _in_a_new_process(job, work, copies, changed)
        yield job, outcome


def _watched(job: Job) -> dict[str, Any]:
    """The data may be too large to copy, and every run has a checksum of it."""
    return {argument: value for argument, value in job.request.live.items() if argument != "data"}


def _changed_objects(job: Job) -> list[str]:
    now = checksums_with_weights(_watched(job))
    return [
        name for name, checksum in now.items() if checksum != job.request.object_checksums[name]
    ]


def _in_a_new_process(
    job: Job, work: Work, copies: dict[int, _Copy], changed: list[str]
) -> JobOutcome:
    if job.request.callback is not None:
        return JobOutcome(
            f"An earlier run changed {abridge(map(describe_object, changed))}, and with a callback "
            "the runs must stay in this process. Keep state that changes out of the objects.",
            is_refusal=True,
        )
    with suppress(KeyError, InputError):
        live = job.request.live | {name: copies[id(v)] for name, v in _watched(job).items()}
        pristine = replace(job, request=replace(job.request, live=live))
        ((_, outcome),) = in_processes([pristine], work, workers=1, threads=torch.get_num_threads())
        return outcome
    return JobOutcome(
        f"An earlier run changed {abridge(map(describe_object, changed))}, and the objects cannot "
        "be copied to another process. Keep state that changes out of them, or put them in a file "
        'and name them as "file.py:NAME".',
        is_refusal=True,
    )
