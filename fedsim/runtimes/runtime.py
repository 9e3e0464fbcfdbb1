"""The `[runtime]` section: what every runtime has in common."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import torch
from flwr.serverapp import Grid
from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from fedsim.core.accelerators import chosen_device, no_cuda_error
from fedsim.core.errors import InputError
from fedsim.core.options import Options
from fedsim.federation.flower.simulated_grid import FIRST_NODE_ID
from fedsim.federation.node.setup import NodeSetup
from fedsim.runtimes.host import Host, Hosting
from fedsim.runtimes.superlink.apps import Blueprint
from fedsim.training.backends.choice import BackendName


class Runtime(Options):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Where clients train. "auto" is CUDA where there is one, unless `backend` is "compiled".
    "mps" is Apple's GPU, which trains one client at a time, and so suits only large models."""
    backend: Literal["auto", BackendName] = "auto"
    """How gradients are computed. "auto" chooses by the module's structure."""
    workers: PositiveInt | None = None
    """Worker processes, or in a sweep the runs at a time. Left out: one for each CPU or GPU."""
    checkpoint_seconds: NonNegativeFloat = 30
    """The time between checkpoints; 0 writes one after every round."""
    state_megabytes: NonNegativeInt = 1024
    """The memory of each worker for its clients' state. The rest goes to a temporary file."""
    tensorboard: bool = False
    """Also write the metrics to `tensorboard/` in the run folder."""

    def check(self) -> None:
        """Raise `InputError` for what can be known before the data is read."""

    @abstractmethod
    def grid(self, setup: NodeSetup, blueprint: Blueprint) -> AbstractContextManager[Grid]:
        """A grid with a node on each worker, which share `setup`'s clients between them."""

    @abstractmethod
    def describe(self, grid: Grid) -> str:
        """A few words for the start-up summary."""

    @property
    def wants_gpu(self) -> bool:
        return self.device == "cuda" or (self.device == "auto" and self.backend != "compiled")

    def device_here(self) -> torch.device:
        """Where clients train on this machine."""
        if self.device != "mps":
            return chosen_device(self.device if self.wants_gpu else "cpu", "runtime.device")
        if not torch.backends.mps.is_available():
            raise InputError('runtime.device: no Apple GPU was found. Set runtime.device = "auto".')
        return torch.device("mps")

    def server_device(self) -> torch.device:
        """Where the server evaluates. A cluster's driver may have no GPU."""
        use_cuda = self.wants_gpu and torch.cuda.is_available()
        return torch.device("cuda" if use_cuda else "cpu")

    def require_gpu_if_asked(self, found: bool) -> None:
        if self.device == "cuda" and not found:
            raise no_cuda_error("runtime.device")


class HostingRuntime(Runtime):
    """A runtime whose workers can be handed Python objects, and so host any Flower app."""

    @abstractmethod
    def start(self, clients: int, hosting: Hosting) -> AbstractContextManager[Grid]:
        """Start workers, at most one for each of `clients`, and stop them afterwards."""

    def grid(self, setup: NodeSetup, blueprint: Blueprint) -> AbstractContextManager[Grid]:
        return self.start(len(setup.data.clients), _Clients(setup, self))


@dataclass(frozen=True)
class _Clients:
    setup: NodeSetup
    runtime: Runtime

    def nodes(self, worker: int, workers: int) -> list[int]:
        return [FIRST_NODE_ID + worker]

    def recipe(self, worker: int, workers: int) -> Callable[[], Host]:
        data = self.setup.data
        share = data if workers == 1 else data.share(data.clients[worker::workers])
        return partial(_host, FIRST_NODE_ID + worker, replace(self.setup, data=share), self.runtime)


def _host(node_id: int, setup: NodeSetup, runtime: Runtime) -> Host:
    return Host.of_node(node_id, setup, runtime.device_here())
