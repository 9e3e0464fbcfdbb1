import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

from fedsim.deploy import compose
from fedsim.deploy.addresses import Address

ADDRESS = Address("10.0.0.5", 8443)
WRITERS = {
    "server": lambda folder: compose.write_server(folder, ADDRESS),
    "device": lambda folder: compose.write_device(folder, "north"),
    "fleet": lambda folder: compose.write_fleet(folder, ADDRESS, ["north", "south"]),
}


def services(file):
    return yaml.safe_load(Path(file).read_text())["services"]


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_no_container_is_roots_even_if_root_wrote_the_bundle(write, monkeypatch):
    monkeypatch.setattr(os, "getuid", lambda: 0)
    write(Path())
    users = {service["user"] for service in services("compose.yaml").values()}
    assert users == {"${FEDSIM_USER:-1000:1000}"}


def test_only_the_file_for_cuda_reserves_a_gpu():
    compose.write_device(Path(), "north")
    assert "deploy" not in services("compose.yaml")["device"]
    device = services("compose.cuda.yaml")["device"]
    assert device["image"] == "${FEDSIM_DEVICE_IMAGE:-fedsim-device:cuda}"
    assert device["deploy"]["resources"]["reservations"]["devices"][0]["capabilities"] == ["gpu"]


def as_compose_reads(file):
    for command in (["docker-compose"], ["docker", "compose"]):
        is_there = shutil.which(command[0])
        if is_there and not subprocess.run([*command, "version"], capture_output=True).returncode:
            return json.loads(
                subprocess.check_output([*command, "--file", file, "config", "--format=json"])
            )
    pytest.skip("install Docker Compose; it needs no engine here")


@pytest.mark.slow
@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
def test_compose_reads_the_file_for_cuda_as_the_same_services_with_gpus(write):
    write(Path())
    expected = as_compose_reads("compose.yaml")
    for service in expected["services"].values():
        gpus = {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
        service["image"] += ":cuda"
        service["deploy"] = {"resources": {"reservations": {"devices": [gpus]}}, "placement": {}}
    assert as_compose_reads("compose.cuda.yaml") == expected
