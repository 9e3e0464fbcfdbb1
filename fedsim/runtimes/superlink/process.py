"""Flower's SuperLink, on loopback, with TLS and node authentication."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import httpx

from fedsim.runtimes.flower_internals.link import Control
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child, free_port


class SuperLink(NamedTuple):
    port: int
    control: Control
    process: Child


@contextmanager
def superlink(certificates: Path, scratch: Path) -> Iterator[SuperLink]:
    """It keeps nothing on disk, and runs no app itself: only this process can take its tasks."""
    port, secret = free_port(), os.urandom(32)
    keys.write_secret(scratch / "secret", secret)
    options = {
        "host": "127.0.0.1",
        "port": port,
        "ssl-ca-certfile": certificates / keys.AUTHORITY,
        "ssl-certfile": certificates / keys.CERTIFICATE,
        "ssl-keyfile": certificates / keys.SERVER_KEY,
        "enable-supernode-auth": True,
        "isolation": "process",
        "superexec-auth-secret-file": scratch / "secret",
    }
    with Child.of_flower("superlink", options, scratch) as process:
        control = Control(f"127.0.0.1:{port}", (certificates / keys.AUTHORITY).read_bytes(), secret)
        while not _answers(control):
            process.require_alive()
            time.sleep(0.1)
        yield SuperLink(port, control, process)


def _answers(control: Control) -> bool:
    try:
        control.nodes()
    except httpx.TransportError:
        return False
    return True
