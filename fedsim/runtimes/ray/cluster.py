"""Starting a private Ray that stays on loopback, or joining a cluster."""

import logging
import math
import os
import signal
import site
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from fedsim.core.errors import InputError
from fedsim.training.process import allocated_cpus

_NO_REPORTS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Some heads report even that reports are off. An empty address makes that fail unsent.
    "RAY_USAGE_STATS_REPORT_URL": "",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # else every start warns of a future default
}
_CONNECT_SECONDS = 5


@dataclass(frozen=True)
class Plan:
    """How many actors to start, and what each gets."""

    workers: int
    cpus: int
    gpus: float


@dataclass(frozen=True)
class Cluster:
    cpus_by_node: list[int]
    gpus: int

    def plan(self, workers: int | None, clients: int, use_gpus: bool) -> Plan:
        gpus, cpus = self.gpus if use_gpus else 0, sum(self.cpus_by_node)
        workers = min(workers or min(gpus, cpus) or cpus or 1, clients)
        if workers > cpus:
            raise InputError(
                f"runtime.workers: {workers} workers need a CPU each, and the cluster has {cpus}. "
                "Lower it, or add nodes."
            )
        most = max(
            each
            for each in range(1, max(self.cpus_by_node) + 1)
            if sum(node // each for node in self.cpus_by_node) >= workers
        )
        return Plan(workers, most, 1 / math.ceil(workers / gpus) if gpus else 0)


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
        yield _survey()
        return
    beyond_loopback = ray_constants.ENABLE_RAY_CLUSTER
    with tempfile.TemporaryDirectory(prefix="fedsim-ray-") as home:
        try:
            with _own_sigterm_handler():
                _start(Path(home), workers) if address is None else _join(address)
            yield _survey()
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


def _survey() -> Cluster:
    import ray

    resources = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return Cluster(
        [int(node.get("CPU", 0)) for node in resources],
        sum(int(node.get("GPU", 0)) for node in resources),
    )


@contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs a handler that exits at once; put the caller's back."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if handler is not None and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)
