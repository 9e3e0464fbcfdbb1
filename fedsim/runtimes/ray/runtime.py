"""The Ray runtime: each actor is a node with a share of the clients."""

import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager

from flwr.serverapp import Grid

from fedsim.core.errors import InputError
from fedsim.core.extras import install_command
from fedsim.runtimes.host import Hosting
from fedsim.runtimes.runtime import HostingRuntime


class RayRuntime(HostingRuntime):
    """Clients shared among Ray actors, on this machine or on a cluster."""

    address: str | None = None
    """A cluster to join: "host:port" or "auto". Left out: a private Ray on this machine."""

    def check(self) -> None:
        if "://" in (self.address or ""):
            raise InputError(
                "runtime.address: fedsim does not work through Ray Client or Ray's job server. Run "
                'it on a machine of the cluster, with runtime.address = "auto".'
            )
        if importlib.util.find_spec("ray") is None:
            raise InputError(
                f"runtime.kind: Ray is not installed. Run `{install_command('ray')}`, or set "
                'runtime.kind = "local".'
            )

    @contextmanager
    def start(self, clients: int, hosting: Hosting) -> Iterator[Grid]:
        from fedsim.runtimes.ray.cluster import connected

        with connected(self.address, self.workers) as cluster:
            from fedsim.runtimes.ray.grid import RayGrid

            self.require_gpu_if_asked(cluster.has_gpus)
            with RayGrid(hosting, cluster.plan(self.workers, clients, self.wants_gpu)) as grid:
                yield grid

    def describe(self, grid: Grid) -> str:
        workers = len(list(grid.get_node_ids()))
        return f"ray, {workers} worker{'s' * (workers > 1)} on {self.address or 'this machine'}"
