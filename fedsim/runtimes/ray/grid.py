"""A Flower `Grid` over Ray actors that keep their nodes resident."""

import copy
import logging
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import ray
import torch
from flwr.app import Error, Message, RecordDict
from ray import exceptions

from fedsim.core.errors import RunError
from fedsim.federation.flower.internals import NODE_UNAVAILABLE
from fedsim.federation.flower.simulated_grid import SimulatedGrid
from fedsim.runtimes.host import Host, Hosting
from fedsim.runtimes.ray.import_path import ImportPath
from fedsim.runtimes.ray.placement import PLACEMENT_SECONDS, Placement
from fedsim.runtimes.shipping import pack
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)

_PATIENT_SECONDS = 20
# Ray's memory monitor kills a worker with an error that is no `RayActorError`.
_LOSSES = (
    exceptions.RayActorError,
    exceptions.OutOfMemoryError,
    exceptions.NodeDiedError,
    exceptions.WorkerCrashedError,
    exceptions.ObjectLostError,
)


class _Worker:
    """The actor."""

    def __init__(self, threads: int, home: str, import_path: ImportPath) -> None:
        torch.set_num_threads(threads)
        if Path(home).is_dir():
            os.environ["HOME"] = home  # a private Ray starts with a scratch one
        import_path.install()
        self._settings = ExitStack()
        self._settings.enter_context(training_process())

    def placed(self) -> None:
        """Returns once Ray has found the actor a place."""

    def load(self, recipe: bytes) -> None:
        self._host: Host = pickle.loads(recipe)()

    def handle(self, letters: list[tuple[Message, dict[str, int]]], *shared: Any) -> list[Message]:
        for message, positions in letters:
            for name, position in positions.items():
                message.content[name] = shared[position]
        return self._host.handle(message for message, _ in letters)


class RayGrid(SimulatedGrid):
    """A worker that dies is replaced by a fresh one, and its messages get Flower's error reply."""

    def __init__(self, hosting: Hosting, plan: Placement) -> None:
        self._worker_of = {
            node: worker
            for worker in range(plan.workers)
            for node in hosting.nodes(worker, plan.workers)
        }
        super().__init__(sorted(self._worker_of))
        self._hosting = hosting
        self._plan = plan
        self._actors: dict[int, Any] = {}
        self._import_path = ray.put(ImportPath.of_this_process())

    def __enter__(self) -> Self:
        self._start_missing(are_replacements=False)
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        self._start_missing(are_replacements=True)
        by_worker: dict[int, list[Message]] = defaultdict(list)
        for message in messages:
            by_worker[self._worker_of[message.metadata.dst_node_id]].append(message)
        shared = _shared_records(messages)
        calls = {
            worker: self._actors[worker].handle.remote(
                [_without(message, shared) for message in own], *shared.values()
            )
            for worker, own in by_worker.items()
        }
        for worker, call in calls.items():
            try:
                yield from ray.get(call)
            except _LOSSES as loss:
                ray.kill(self._actors.pop(worker))
                is_full = isinstance(loss, exceptions.OutOfMemoryError)
                fate = "ran out of memory" if is_full else "died"
                error = Error(NODE_UNAVAILABLE, f"Ray worker {worker} {fate}")
                yield from (Message(error, reply_to=message) for message in by_worker[worker])

    def _start_missing(self, are_replacements: bool) -> None:
        plan = self._plan
        if not (missing := [w for w in range(plan.workers) if w not in self._actors]):
            return
        self._start(missing, plan.cpus)
        try:
            unplaced = self._unplaced(missing, _PATIENT_SECONDS)
            if unplaced and are_replacements:
                logger.warning("The cluster has no room left, so workers now share their CPUs.")
                self._start(unplaced, 0)
            elif unplaced:
                logger.info("Waiting for Ray to place %d workers.", len(unplaced))
            if unplaced := self._unplaced(unplaced, PLACEMENT_SECONDS):
                raise RunError(
                    f"Ray found no place for {len(unplaced)} workers of {plan.cpus} CPUs in "
                    f"{PLACEMENT_SECONDS} s. Free the cluster, or lower runtime.workers."
                )
            recipes = ((w, pack(self._hosting.recipe(w, plan.workers))) for w in missing)
            ray.get([self._actors[worker].load.remote(recipe) for worker, recipe in recipes])
        except (*_LOSSES, exceptions.RayTaskError) as error:
            raise RunError(
                "A Ray worker could not start. Every machine needs this version of fedsim, the "
                f"packages that your files import, and memory for its share.\n{error}"
            ) from error

    def _start(self, workers: list[int], reserved_cpus: int) -> None:
        actor_class = ray.remote(_Worker).options(
            num_cpus=reserved_cpus, num_gpus=self._plan.gpus, scheduling_strategy="SPREAD"
        )
        for worker in workers:
            if worker in self._actors:
                ray.kill(self._actors[worker])
            arguments = self._plan.cpus, str(Path.home()), self._import_path
            self._actors[worker] = actor_class.remote(*arguments)

    def _unplaced(self, workers: list[int], seconds: float) -> list[int]:
        calls = {self._actors[worker].placed.remote(): worker for worker in workers}
        _, pending = (
            ray.wait(list(calls), num_returns=len(calls), timeout=seconds) if calls else ((), ())
        )
        return [calls[call] for call in pending]


def _shared_records(messages: list[Message]) -> dict[int, Any]:
    """Put each array record that several messages hold into Ray's store, once."""
    holders: dict[int, list[Any]] = defaultdict(list)
    for message in messages:
        for record in message.content.array_records.values():
            holders[id(record)].append(record)
    return {key: ray.put(records[0]) for key, records in holders.items() if len(records) > 1}


def _without(message: Message, shared: dict[int, Any]) -> tuple[Message, dict[str, int]]:
    """The message less its shared records, and the position of each in `shared`."""
    keys = list(shared)
    positions = {n: keys.index(id(r)) for n, r in message.content.items() if id(r) in shared}
    rest = copy.copy(message)
    rest.content = RecordDict({n: r for n, r in message.content.items() if n not in positions})
    return rest, positions
