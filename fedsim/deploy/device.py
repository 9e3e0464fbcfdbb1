"""`fedsim deploy join`: keeps a SuperNode connected, and answers its messages."""

import logging
import os
import re
import ssl
import threading
import time
from pathlib import Path

import httpx

from fedsim.core.errors import InputError, RunError
from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.folders import locked
from fedsim.core.storage.text_files import read_bytes
from fedsim.deploy.addresses import Address
from fedsim.deploy.device_app import Device
from fedsim.experiments.runs.signals import Signals
from fedsim.runtimes.flower_internals.auth_probe import is_registered
from fedsim.runtimes.flower_internals.polling import Patience
from fedsim.runtimes.flower_internals.tasks import Tasks
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.children import Child, free_port
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 15
_PULSE_SECONDS = 10
_JOINED = re.compile(rb"SuperNode ID: (\d+)")


def join(folder: Path, data: Path | None, server: str | None) -> None:
    """Runs until a signal ends it, or the server turns this device away."""
    bundle = DeviceBundle(folder)
    address = Address.parse(server or bundle.settings().server)
    with Signals().handled(), training_process(), locked(bundle.state):
        device = Device(bundle, data)
        logger.warning("This device has %s.", device.check_data())
        while True:
            _wait_to_be_let_in(bundle, address)
            _stay_connected(bundle, address, device)
            logger.warning("Lost the server. Joining again.")
            time.sleep(1)


def _wait_to_be_let_in(bundle: DeviceBundle, address: Address) -> None:
    authority, key = read_bytes(bundle.folder / keys.AUTHORITY), keys.read_device_key(bundle.folder)
    former = bundle.state / "node-id.txt"
    node = int(former.read_text()) if former.exists() else None
    patience, said = Patience(_RETRY_SECONDS), ""
    while True:
        try:
            if is_registered(str(address), authority, key, node):
                return
            raise RunError(
                f"The server at {address} does not know this device's key: it was never added, or "
                "was revoked. Get a new bundle from `fedsim deploy add`."
            )
        except (ssl.SSLError, UnicodeError) as error:
            raise InputError(
                f"{keys.AUTHORITY} is damaged. Copy the device's bundle again."
            ) from error
        except httpx.HTTPError as error:
            if (problem := _passing_problem(error, address)) != said:
                logger.warning("%s Trying again.", said := problem)
        time.sleep(max(0.5, patience.next_wait()))


def _passing_problem(error: httpx.HTTPError, address: Address) -> str:
    """What may come right by itself, in words. Anything else is raised."""
    if isinstance(error, httpx.HTTPStatusError):
        if error.response.status_code != httpx.codes.UNAUTHORIZED:
            return f"The server at {address} answers with status {error.response.status_code}."
        return (
            "The server refuses this device's signature, as it does if the clock here is 5 s fast "
            f"or 5 minutes slow. Its time is {error.response.headers.get('date')}; set the clock."
        )
    if "not yet valid" in str(error):
        return "The server's certificate is not yet valid by this device's clock; set the clock."
    if reason := re.search(r"certificate verify failed: ([^(]+)", str(error)):
        raise RunError(
            f"The certificate of the server at {address} is not one that this device trusts "
            f"({reason[1].strip().rstrip('.')}). Use the address and the bundle from that server's "
            "own `fedsim deploy init`."
        ) from error
    return f"Cannot reach the server at {address} ({error})."


def _stay_connected(bundle: DeviceBundle, address: Address, device: Device) -> None:
    port, secret = free_port(), os.urandom(32)
    keys.write_secret(bundle.state / "secret", secret)
    options = {
        "superlink": address,
        "root-certificates": bundle.folder / keys.AUTHORITY,
        "auth-supernode-private-key": bundle.folder / keys.DEVICE_KEY,
        "port": port,
        "isolation": "process",
        "superexec-auth-secret-file": bundle.state / "secret",
        "max-wait-time": 30,
    }
    with Child.of_flower("supernode", options, bundle.state) as supernode:
        while not (joined := _JOINED.search(supernode.log.read_bytes())):
            if not supernode.alive:
                logger.warning("The SuperNode could not join; %s says why.", supernode.log)
                time.sleep(_RETRY_SECONDS)
                return
            time.sleep(0.1)
        write_atomically(bundle.state / "node-id.txt", joined[1])
        logger.warning("Joined the server at %s.", address)
        threading.Thread(target=_pulse, args=(bundle.state, supernode), daemon=True).start()
        tasks, patience = Tasks(f"127.0.0.1:{port}", None, secret), Patience(0.5)
        while supernode.alive:
            try:
                if (task := tasks.take()) is None:
                    time.sleep(patience.next_wait())
                    continue
                tasks.answer(task, device.handle)
                patience = Patience(0.5)
            except Exception as error:  # whatever Flower raises, a new SuperNode is the remedy
                logger.debug("The SuperNode failed: %s", error)
                return


def _pulse(state: Path, supernode: Child) -> None:
    """For a container's health check."""
    while supernode.alive:
        (state / "alive").touch()
        time.sleep(_PULSE_SECONDS)
