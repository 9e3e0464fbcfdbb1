"""Flower's SuperLink, on loopback, with TLS and node authentication."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from fedsim.core.storage.atomic import write_secret
from fedsim.runtimes.flower_internals.link import Control
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child, free_port

_QUIET_FLOWER = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_LOG_LEVEL": "WARNING",  # or every request would get a line
}


class SuperLink(NamedTuple):
    port: int
    control: Control
    process: Child


@contextmanager
def superlink(scratch: Path) -> Iterator[SuperLink]:
    """It keeps nothing on disk, and runs no app itself: only this process can take its tasks.

    Its certificates, in `scratch`, are for loopback alone.
    """
    keys.write_certificates(scratch, [])
    port, secret = free_port(), os.urandom(32)
    write_secret(scratch / "secret", secret)
    options = {
        "host": "127.0.0.1",
        "port": port,
        "ssl-ca-certfile": scratch / keys.AUTHORITY,
        "ssl-certfile": scratch / keys.CERTIFICATE,
        "ssl-keyfile": scratch / keys.SERVER_KEY,
        "enable-supernode-auth": True,
        "isolation": "process",
        "superexec-auth-secret-file": scratch / "secret",
    }
    command = [sys.executable, "-P", "-m", "fedsim.runtimes.flower_internals.launch"]
    command += [
        f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()
    ]
    environment = _QUIET_FLOWER | {"FLWR_HOME": str(scratch)}
    with Child("Flower's SuperLink", command, scratch / "superlink.log", environment) as process:
        control = Control(f"127.0.0.1:{port}", (scratch / keys.AUTHORITY).read_bytes(), secret)
        while not _answers(control):
            process.require_alive()
            time.sleep(0.1)
        with closing(control):
            yield SuperLink(port, control, process)


def _answers(control: Control) -> bool:
    try:
        control.nodes()
    except httpx.TransportError:
        return False
    return True
