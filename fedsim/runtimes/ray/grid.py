"""A Flower `Grid` over Ray actors that keep their nodes resident."""

import copy
import os
import pickle
import sys
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Self

import ray
import torch
from flwr.app import Error, Message, RecordDict
from ray.exceptions import GetTimeoutError, RayActorError, RayTaskError

from fedsim.core.errors import RunError
from fedsim.federation.flower.internals import NODE_UNAVAILABLE
from fedsim.federation.flower.simulated_grid import SimulatedGrid
from fedsim.runtimes.host import Host, Hosting
from fedsim.runtimes.ray.cluster import Plan
from fedsim.runtimes.ray.shipping import pack
from fedsim.training.process import training_process

_PLACEMENT_SECONDS = 300


class _Worker:
    """The actor."""

    def __init__(self, threads: int, home: str, import_path: list[str]) -> None:
        torch.set_num_threads(threads)
        if Path(home).is_dir():
            os.environ["HOME"] = home  # a private Ray starts with a scratch one
        # Where the files are shared, this serves imports made inside the user's functions.
        sys.path += [folder for folder in import_path if folder not in sys.path]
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

    def __init__(self, hosting: Hosting, plan: Plan) -> None:
        self._worker_of = {
            node: worker
            for worker in range(plan.workers)
            for node in hosting.nodes(worker, plan.workers)
        }
        super().__init__(sorted(self._worker_of))
        self._hosting = hosting
        self._plan = plan
        self._actors: dict[int, Any] = {}

    def __enter__(self) -> Self:
        self._start_missing()
        return self

    def __exit__(self, *_: object) -> None:
        for actor in self._actors.values():
            ray.kill(actor)

    def deliver(self, messages: list[Message]) -> Iterator[Message]:
        self._start_missing()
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
            except RayActorError:
                del self._actors[worker]
                error = Error(NODE_UNAVAILABLE, f"Ray worker {worker} died")
                yield from (Message(error, reply_to=message) for message in by_worker[worker])

    def _start_missing(self) -> None:
        missing = [worker for worker in range(self._plan.workers) if worker not in self._actors]
        if not missing:
            return
        actor_class = ray.remote(_Worker).options(
            num_cpus=self._plan.cpus, num_gpus=self._plan.gpus, scheduling_strategy="SPREAD"
        )
        arguments = self._plan.cpus, str(Path.home()), sys.path
        started: dict[int, Any] = {worker: actor_class.remote(*arguments) for worker in missing}
        self._actors |= started
        placed = [actor.placed.remote() for actor in started.values()]
        loaded = [
            actor.load.remote(pack(self._hosting.recipe(worker, self._plan.workers)))
            for worker, actor in started.items()
        ]
        try:
            ray.get(placed, timeout=_PLACEMENT_SECONDS)
            ray.get(loaded)
        except GetTimeoutError as error:
            raise RunError(
                f"Ray found no place for {len(missing)} workers of {self._plan.cpus} CPUs in "
                f"{_PLACEMENT_SECONDS} s. Free the cluster, or lower runtime.workers."
            ) from error
        except (RayActorError, RayTaskError) as error:
            raise RunError(
                "A Ray worker could not start. Every machine needs this version of fedsim and the "
                f"packages that your files import.\n{error}"
            ) from error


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
