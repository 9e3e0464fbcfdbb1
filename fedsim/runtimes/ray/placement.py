"""How many workers a cluster gets, and what each reserves. A worker must fit on one machine."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from fedsim.core.errors import InputError

PLACEMENT_SECONDS = 300
_GPU_PARTS = 10_000  # Ray counts resources in these


class RayMachine(NamedTuple):
    cpus: int
    gpus: int = 0

    def holds(self, cpus: int, workers_a_gpu: int) -> int:
        """So many workers of `cpus` CPUs each. Without GPUs, `workers_a_gpu` is 0."""
        return min(self.cpus // cpus, self.gpus * workers_a_gpu if workers_a_gpu else self.cpus)


@dataclass(frozen=True)
class Placement:
    workers: int
    cpus: int
    gpus: float


@dataclass(frozen=True)
class Cluster:
    running: list[RayMachine]
    startable: list[RayMachine] = field(default_factory=list)
    """Those that its autoscaler may add."""

    @property
    def has_gpus(self) -> bool:
        return any(machine.gpus and machine.cpus for machine in self.running + self.startable)

    def can_place(self, plan: Placement) -> bool:
        machines = self.running + self.startable
        return any(own.cpus >= plan.cpus and own.gpus >= plan.gpus for own in machines)

    def plan(self, workers: int | None, clients: int, use_gpus: bool) -> Placement:
        """It counts on no more new machines than the workers need."""
        use_gpus = use_gpus and self.has_gpus
        machines, spare = (
            [own for own in given if own.cpus and (own.gpus or not use_gpus)]
            for given in (self.running, self.startable)
        )
        if not machines and not spare:  # its nodes may be on their way
            return Placement(min(workers or 1, clients), 1, 0)
        while spare and sum(own.cpus for own in machines) < min(workers or 1, clients):
            machines.append(spare.pop(0))
        workers = min(workers or sum(own.holds(1, use_gpus) for own in machines), clients)
        if workers > (cpus := sum(own.cpus for own in machines)):
            raise InputError(
                f"runtime.workers: {workers} workers need a CPU each, and the cluster has {cpus}"
                f"{' on machines with a GPU' * use_gpus}. Lower it, or add nodes."
            )

        def fits(cpus: int, workers_a_gpu: int) -> bool:
            return sum(own.holds(cpus, workers_a_gpu) for own in machines) >= workers

        sharing = next(n for n in range(1, workers + 1) if fits(1, n)) if use_gpus else 0
        each = max(n for n in range(1, max(own.cpus for own in machines) + 1) if fits(n, sharing))
        return Placement(
            workers, each, math.floor(_GPU_PARTS / sharing) / _GPU_PARTS if sharing else 0
        )
