"""The local runtime: one node, in this process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from flwr.app import Message
from flwr.serverapp import Grid

from fedsim.federation.flower.simulated_grid import SimulatedGrid
from fedsim.runtimes.host import Host, Hosting
from fedsim.runtimes.runtime import HostingRuntime


class LocalGrid(SimulatedGrid):
    def __init__(self, host: Host) -> None:
        super().__init__(host.contexts, copies_messages=host.is_users)
        self._host = host

    def deliver(self, messages: list[Message]) -> list[Message]:
        return self._host.handle(messages)


class LocalRuntime(HostingRuntime):
    """All clients in this process."""

    def check(self) -> None:
        self.device_here()

    @contextmanager
    def start(self, clients: int, hosting: Hosting) -> Iterator[Grid]:
        yield LocalGrid(hosting.recipe(0, 1)())

    def describe(self, grid: Grid) -> str:
        return f"local, {torch.get_num_threads()} threads"
