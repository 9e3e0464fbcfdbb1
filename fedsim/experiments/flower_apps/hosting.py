"""Serving a `ClientApp` on a grid, for its `ServerApp`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

from flwr.app import Context, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

from fedsim.core.errors import InputError
from fedsim.experiments.scenario.draft import Draft
from fedsim.experiments.scenario.scenario import check_scenario
from fedsim.federation.flower.simulated_grid import FIRST_NODE_ID, RUN_ID, SimulatedGrid
from fedsim.runtimes.host import Host
from fedsim.runtimes.runtime import HostingRuntime

_SERVER_NODE_ID = 1
RunConfig = dict[str, bool | int | float | str]


def run_flower(
    server_app: ServerApp,
    client_app: ClientApp,
    *,
    nodes: int,
    run_config: Mapping[str, bool | int | float | str] | None = None,
    runtime: Mapping[str, Any] | None = None,
) -> Context:
    """Run a Flower Message-API app, and return the `ServerApp`'s context.

    Args:
        server_app: Runs in this process.
        client_app: Serves every node. A node's context has `partition-id` and `num-partitions`,
            and keeps its state from one message to the next.
        nodes: How many nodes there are.
        run_config: What both apps find in `context.run_config`.
        runtime: A scenario's `[runtime]` section, such as {"kind": "ray", "workers": 4}.
    """
    if not isinstance(server_app, ServerApp) or not isinstance(client_app, ClientApp):
        raise InputError("run_flower takes a Flower ServerApp and then a ClientApp.")
    if nodes < 1:
        raise InputError(f"nodes={nodes}: give 1 or more.")
    with hosted(client_app, nodes, dict(run_config or {}), hosting_runtime(runtime or {})) as given:
        server_app(*given)
    return given[1]


def hosting_runtime(section: Mapping[str, Any]) -> HostingRuntime:
    chosen = check_scenario(Draft.read({"runtime": section}), {}).runtime
    if not isinstance(chosen, HostingRuntime):
        raise InputError('runtime.kind: Flower apps run on "local" or "ray". Choose one of those.')
    chosen.check()
    return chosen


@contextmanager
def hosted(
    app: ClientApp, nodes: int, config: RunConfig, runtime: HostingRuntime
) -> Iterator[tuple[SimulatedGrid, Context]]:
    """What a `ServerApp` is called with."""
    with runtime.start(nodes, _Partitions(app, nodes, config)) as grid:
        assert isinstance(grid, SimulatedGrid)
        yield grid, Context(RUN_ID, _SERVER_NODE_ID, {}, RecordDict(), dict(config))


@dataclass(frozen=True)
class _Partitions:
    app: ClientApp
    count: int
    run_config: RunConfig

    def nodes(self, worker: int, workers: int) -> list[int]:
        return [FIRST_NODE_ID + partition for partition in range(worker, self.count, workers)]

    def recipe(self, worker: int, workers: int) -> Callable[[], Host]:
        contexts = [
            Context(
                run_id=RUN_ID,
                node_id=node,
                node_config={"partition-id": node - FIRST_NODE_ID, "num-partitions": self.count},
                state=RecordDict(),
                run_config=dict(self.run_config),
            )
            for node in self.nodes(worker, workers)
        ]
        return partial(Host.of_app, self.app, contexts)
