"""Starting a private Ray that stays on loopback, or joining a cluster."""

import logging
import os
import signal
import site
import socket
import tempfile
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from fedsim.core.errors import InputError
from fedsim.runtimes.ray.placement import Cluster, RayMachine
from fedsim.training.process import allocated_cpus

_NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Some heads report even that reports are off. An empty address makes that fail unsent.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # else every start warns of a future default
}
_CONNECT_SECONDS = 5
_MOST_MACHINES = 10_000


@contextmanager
def _environment(changes: dict[str, str]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in changes}
    os.environ.update(changes)
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                del os.environ[name]
            else:
                os.environ[name] = value


@contextmanager
def loopback_settings(scratch_home: Path) -> Iterator[None]:
    """Ray processes that start in here neither call out nor listen beyond loopback."""
    # Unless it finds this file in its home, every head probes the cloud metadata services.
    (scratch_home / "ray_bootstrap_config.yaml").write_text("{}")
    settings = {
        "HOME": str(scratch_home),
        "PYTHONUSERBASE": site.getuserbase(),  # packages installed with --user stay importable
        # Without this Ray finds its address by a socket toward a public DNS server.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    with _environment(_NO_REPORTS | settings):
        from ray._private import ray_constants

        # Ray read that variable when first imported, which may have been before this.
        ray_constants.ENABLE_RAY_CLUSTER = False
        yield


@contextmanager
def connected(address: str | None, workers: int | None) -> Iterator[Cluster]:
    """A connection that this process already has is used as it is, and left open."""
    with _environment(_NO_REPORTS):
        import ray
    from ray._private import ray_constants

    if ray.is_initialized():
        yield survey()
        return
    beyond_loopback = ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="fedsim-ray-") as home:
        try:
            with _own_sigterm_handler():
                _start(Path(home), workers) if address is None else _join(address)
            yield survey()
        finally:
            ray.shutdown()
            ray_constants.ENABLE_RAY_CLUSTER = beyond_loopback


def _start(scratch_home: Path, workers: int | None) -> None:
    import ray

    with loopback_settings(scratch_home):
        ray.init(
            address="local",
            num_cpus=max(allocated_cpus(), workers or 1),
            include_dashboard=False,
            logging_level=logging.ERROR,
            log_to_driver=False,
        )


def _join(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    try:
        if address != "auto":
            # Ray itself would keep trying a wrong address for many minutes.
            socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
        with _environment(_NO_REPORTS):
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, OverflowError) as error:
        raise InputError(
            f"runtime.address: no Ray cluster answers at '{address}' ({error}). Give its head as "
            '"host:port", or leave runtime.address out to use this machine.'
        ) from error


def survey() -> Cluster:
    import ray
    from ray._private.state import state

    def machine(resources: Mapping[str, float]) -> RayMachine:
        return RayMachine(int(resources.get("CPU", 0)), int(resources.get("GPU", 0)))

    running = [machine(node["Resources"]) for node in ray.nodes() if node["Alive"]]
    # Ray's second autoscaler publishes its node types. A count of -1 means no limit.
    groups = getattr(state.get_cluster_config(), "node_group_configs", ())
    possible = Counter[RayMachine]()
    for group in groups:
        is_bounded = 0 <= group.max_count < _MOST_MACHINES
        possible[machine(group.resources)] += group.max_count if is_bounded else _MOST_MACHINES
    return Cluster(running, list((possible - Counter(running)).elements()))


@contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that exits at once; put the caller's back."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
