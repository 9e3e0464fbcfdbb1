"""The Ray runtime: each actor is a node with a share of the clients."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from flwr.serverapp import Grid

from fedsim.errors import InputError
from fedsim.federation.node import NodeSetup
from fedsim.runtimes.host import FIRST_NODE_ID, Host
from fedsim.runtimes.runtime import Runtime


class RayRuntime(Runtime):
    """Clients shared among Ray actors, on this machine or on a cluster."""

    address: str | None = None
    """A cluster to join: "host:port" or "auto". Left out: a private Ray on this machine."""

    def check(self) -> None:
        if importlib.util.find_spec("ray") is None:
            raise InputError(
                "runtime.kind: Ray is not installed. Run `pip install '.[ray]'` in fedsim's "
                'source folder, or set runtime.kind = "local".'
            )

    @contextmanager
    def grid(self, setup: NodeSetup) -> Iterator[Grid]:
        from fedsim.runtimes.ray_cluster import connected

        with connected(self.address, self.workers) as cluster:
            from fedsim.runtimes.ray_grid import RayGrid

            self.require_gpu_if_asked(cluster.gpus > 0)
            plan = cluster.plan(self.workers, len(setup.data.clients), self.device != "cpu")

            def recipe(worker: int) -> Callable[[], Host]:
                share = setup.data.share(setup.data.clients[worker :: plan.workers])
                return partial(_host, FIRST_NODE_ID + worker, replace(setup, data=share), self)

            nodes = {FIRST_NODE_ID + worker: worker for worker in range(plan.workers)}
            with RayGrid(nodes, recipe, plan) as grid:
                yield grid

    def describe(self, grid: Grid) -> str:
        workers = len(list(grid.get_node_ids()))
        return f"ray, {workers} worker{'s' * (workers > 1)} on {self.address or 'this machine'}"


def _host(node_id: int, setup: NodeSetup, runtime: Runtime) -> Host:
    return Host.of_node(node_id, setup, runtime.device_here())
