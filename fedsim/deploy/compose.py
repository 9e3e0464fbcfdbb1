"""Compose files: for the server, for each device, and for all of them on one machine."""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from fedsim.deploy.addresses import Address

FLEET_HOST = "server"
_FIRST_USER = "1000:1000"
# Compose does not start a service that reserves a GPU where there is none.
_FOR_A_GPU = """\
    # To train on an NVIDIA GPU, uncomment the next line.
    # deploy: {resources: {reservations: {devices: [{driver: nvidia, capabilities: [gpu]}]}}}
"""


def write_server(folder: Path, address: Address) -> None:
    interface = "127.0.0.1:" if address.is_loopback else ""
    service = _server(".") | {"ports": [f"{interface}{address.port}:{address.port}"]}
    _write(folder, "fedsim-server", {"server": service})


def write_device(folder: Path, name: str) -> None:
    _write(folder, f"fedsim-{name}", {"device": _device(".")}, _FOR_A_GPU)


def write_fleet(folder: Path, address: Address, names: Iterable[str]) -> None:
    """Its network is private, and no port is published."""
    join = ["join", "/bundle", f"--server={FLEET_HOST}:{address.port}"]
    devices = {name: _device(f"./devices/{name}") | {"command": join} for name in names}
    _write(folder, "fedsim-fleet", {FLEET_HOST: _server("./server"), **devices})


def _server(bundle: str) -> dict[str, Any]:
    return _service("${FEDSIM_SERVER_IMAGE:-fedsim-server}") | {"volumes": [f"{bundle}:/bundle"]}


def _device(bundle: str) -> dict[str, Any]:
    volumes = [
        f"{bundle}:/bundle:ro",
        f"{bundle}/data:/bundle/data:ro",
        f"{bundle}/state:/bundle/state",
    ]
    return _service("${FEDSIM_DEVICE_IMAGE:-fedsim-device}") | {"volumes": volumes}


def _service(image: str) -> dict[str, Any]:
    """It runs as the owner of the bundle, whose key nobody else may read; but never as root."""
    user = f"{os.getuid()}:{os.getgid()}" if os.getuid() else _FIRST_USER
    return {
        "image": image,
        "user": f"${{FEDSIM_USER:-{user}}}",
        "init": True,
        "restart": "unless-stopped",
        "stop_grace_period": "30s",
        "logging": {"driver": "json-file", "options": {"max-size": "1m", "max-file": "3"}},
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
    }


def _write(folder: Path, name: str, services: dict[str, Any], ending: str = "") -> None:
    document = {"name": name, "services": services}
    (folder / "compose.yaml").write_text(yaml.safe_dump(document, sort_keys=False) + ending)
