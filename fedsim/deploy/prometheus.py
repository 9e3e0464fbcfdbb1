"""A running server's status, for Prometheus to scrape."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from prometheus_client import CollectorRegistry, Metric, start_http_server
from prometheus_client.registry import Collector

from fedsim.core.errors import InputError
from fedsim.deploy.addresses import Address
from fedsim.deploy.overview import Overview
from fedsim.deploy.server_bundle import ServerBundle

logger = logging.getLogger(__name__)

_GAUGES = {
    "device_online": "1 if the device was heard in the last minute and takes work.",
    "device_last_heard_timestamp_seconds": "When the device was last heard.",
    "device_info": "The device's version.",
    "device_problem": "1 while the device refuses, fails or cannot join, with the reason.",
    "device_epsilon": "What the device has spent, by its own ledger.",
    "device_max_epsilon": "The budget that the device's owner has set.",
    "device_awaited_seconds": "How long the present exchange has waited for the device.",
    "run_info": "The run's status.",
    "run_round": "The rounds that the run has had.",
    "run_planned_rounds": "The rounds that the run is to have.",
    "certificate_expiry_timestamp_seconds": "When the server's certificate ends.",
}

_Sample = tuple[str, dict[str, str], float | None]


class StatusCollector(Collector):
    def __init__(self, bundle: ServerBundle) -> None:
        self._bundle = bundle

    def collect(self) -> list[Metric]:
        gauges = {name: Metric(f"fedsim_{name}", text, "gauge") for name, text in _GAUGES.items()}
        for name, labels, value in _samples(Overview.of(self._bundle)):
            if value is not None:
                gauges[name].add_sample(gauges[name].name, labels, value)
        return list(gauges.values())


def _samples(overview: Overview) -> Iterator[_Sample]:
    for name, device in overview.devices.items():
        labels = {"device": name}
        yield "device_online", labels, device.online
        yield "device_last_heard_timestamp_seconds", labels, device.heard
        yield "device_epsilon", labels, device.epsilon
        yield "device_max_epsilon", labels, device.max_epsilon
        if device.version:
            yield "device_info", labels | {"version": device.version}, 1
        if device.problem:
            yield "device_problem", labels | {"reason": device.problem}, 1
    if awaited := overview.status.awaited:
        for name in awaited.devices:
            yield "device_awaited_seconds", {"device": name}, time.time() - awaited.since
    for name, run in overview.runs.items():
        yield "run_info", {"run": name, "status": run.status}, 1
        yield "run_round", {"run": name}, run.round
        yield "run_planned_rounds", {"run": name}, run.rounds
    ends = datetime.combine(overview.certificate_ends, datetime.min.time(), UTC)
    yield "certificate_expiry_timestamp_seconds", {}, ends.timestamp()


@contextmanager
def serving_metrics(bundle: ServerBundle, asked: Address | None) -> Iterator[None]:
    """By default on loopback, at the port after the server's own."""
    address = asked or Address("127.0.0.1", bundle.settings().port % 65535 + 1)
    registry = CollectorRegistry()
    registry.register(StatusCollector(bundle))
    try:
        server, _ = start_http_server(address.port, address.host, registry)
    except OSError as error:
        problem = f"Cannot serve metrics on {address}: {error.strerror}. Give another --metrics."
        if asked:
            raise InputError(problem) from error
        logger.warning("%s", problem)
        yield
        return
    logger.info("Metrics for Prometheus are at http://%s/metrics.", address)
    with server:
        try:
            yield
        finally:
            server.shutdown()
