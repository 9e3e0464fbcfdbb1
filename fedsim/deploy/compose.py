"""Compose files: for the server, for each device, and for all of them on one machine.

Compose does not start a service that reserves a GPU where there is none. So beside each
compose.yaml lies a compose.cuda.yaml, which extends it with the CUDA images and the GPUs.
"""

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from fedsim.deploy.addresses import Address

FLEET_HOST = "server"
_FIRST_USER = "1000:1000"
_CPU_FILE, _CUDA_FILE = "compose.yaml", "compose.cuda.yaml"


def write_server(folder: Path, address: Address) -> None:
    interface = "127.0.0.1:" if address.is_loopback else ""
    service = _server(".") | {"ports": [f"{interface}{address.port}:{address.port}"]}
    _write(folder, "fedsim-server", {"server": service})


def write_device(folder: Path, name: str) -> None:
    _write(folder, f"fedsim-{name}", {"device": _device(".")})


def write_fleet(folder: Path, address: Address, names: Iterable[str]) -> None:
    """Its network is private, and no port is published."""
    join = ["join", "/bundle", f"--server={FLEET_HOST}:{address.port}"]
    devices = {name: _device(f"./devices/{name}") | {"command": join} for name in names}
    _write(folder, "fedsim-fleet", {FLEET_HOST: _server("./server"), **devices})


def _server(bundle: str) -> dict[str, Any]:
    return _service("server") | {"volumes": [f"{bundle}:/bundle"]}


def _device(bundle: str) -> dict[str, Any]:
    volumes = [
        f"{bundle}:/bundle:ro",
        f"{bundle}/data:/bundle/data:ro",
        f"{bundle}/state:/bundle/state",
    ]
    return _service("device") | {"volumes": volumes}


def _service(role: str) -> dict[str, Any]:
    """It runs as the owner of the bundle, whose key nobody else may read; but never as root."""
    user = f"{os.getuid()}:{os.getgid()}" if os.getuid() else _FIRST_USER
    return {
        "image": f"${{FEDSIM_{role.upper()}_IMAGE:-fedsim-{role}}}",
        "user": f"${{FEDSIM_USER:-{user}}}",
        "init": True,
        # "on-failure" would not survive a reboot. The image keeps a revoked device stopped.
        "restart": "unless-stopped",
        "stop_grace_period": "30s",
        "logging": {"driver": "json-file", "options": {"max-size": "1m", "max-file": "3"}},
        "read_only": True,
        "tmpfs": ["/tmp"],
        "cap_drop": ["ALL"],
        "security_opt": ["no-new-privileges:true"],
    }


def _with_cuda(name: str, service: dict[str, Any]) -> dict[str, Any]:
    gpus = {"driver": "nvidia", "count": "all", "capabilities": ["gpu"]}
    return {
        "extends": {"file": _CPU_FILE, "service": name},
        "image": service["image"].removesuffix("}") + ":cuda}",  # a tag for the variable's default
        "deploy": {"resources": {"reservations": {"devices": [gpus]}}},
    }


def _write(folder: Path, project: str, services: dict[str, Any]) -> None:
    with_cuda = {name: _with_cuda(name, service) for name, service in services.items()}
    for file, listed in ((_CPU_FILE, services), (_CUDA_FILE, with_cuda)):
        document = {"name": project, "services": listed}
        (folder / file).write_text(yaml.safe_dump(document, sort_keys=False))
