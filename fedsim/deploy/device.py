"""`fedsim deploy join`: stays connected to the server, and answers its messages."""

import logging
import re
import ssl
import time
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import httpx

from fedsim.core.errors import InputError, RunError
from fedsim.core.logs import also_logging_to, rotating_log
from fedsim.core.storage.folders import locked
from fedsim.deploy.addresses import Address
from fedsim.deploy.authorities import Authorities
from fedsim.deploy.connection import Connection
from fedsim.deploy.device_app import Device
from fedsim.deploy.heartbeat import Heartbeat
from fedsim.experiments.runs.signals import Signals
from fedsim.runtimes.flower_internals.fleet import Fleet, UnknownKeyError
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.device_bundle import DeviceBundle
from fedsim.runtimes.superlink.polling import Patience
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 3


def join(folder: Path, data: Path | None, server: str | None) -> None:
    """Runs until a signal ends it, or the server turns this device away."""
    bundle = DeviceBundle(folder)
    address = Address.parse(server or bundle.settings().server)
    with (
        Signals().handled(),
        training_process(),
        locked(bundle.state),
        also_logging_to(rotating_log(bundle.state / "device.log")),
    ):
        device = Device(bundle, data)
        logger.warning("This device has %s.", device.check_data())
        with Heartbeat(bundle, partial(_connect, bundle, address)) as heartbeat:
            _stay_connected(bundle, address, device, heartbeat)


def _connect(bundle: DeviceBundle, address: Address) -> Fleet:
    try:
        return Fleet(str(address), Authorities(bundle).read(), keys.read_device_key(bundle.folder))
    except (ssl.SSLError, UnicodeError, ValueError) as error:
        raise InputError(f"{keys.AUTHORITY} is damaged. Copy the device's bundle again.") from error


def _stay_connected(
    bundle: DeviceBundle, address: Address, device: Device, heartbeat: Heartbeat
) -> None:
    known: dict[str, bytes] = {}
    patience, said, renews = Patience(_LONGEST_PAUSE), "", not bundle.settings().simulated

    def say(news: str) -> None:
        nonlocal said
        if news != said:
            logger.warning("%s", said := news)

    while True:
        heartbeat.note_progress()
        heartbeat.has_new_authorities, connection = False, None
        with closing(_connect(bundle, address)) as fleet:
            try:
                connection = Connection(fleet, heartbeat, known)
                heartbeat.node = connection.node
                say(f"Joined the server at {address}.")
                connection.serve(device.handle, renews)
            except UnknownKeyError as error:
                raise RunError(
                    f"The server at {address} does not know this device's key: it was never added, "
                    "or was revoked. Get a new bundle from `fedsim deploy add`."
                ) from error
            except httpx.HTTPError as error:
                if connection is not None:  # joining again will tell what is wrong, if it lasts
                    patience = Patience(_LONGEST_PAUSE)
                elif not heartbeat.has_new_authorities:
                    say(f"{_passing_problem(error, address)} Trying again.")
            except KeyboardInterrupt:
                if connection is not None:
                    heartbeat.node = None
                    with suppress(httpx.HTTPError):
                        fleet.deactivate(connection.node)
                raise
        time.sleep(max(0.2, patience.next_wait()))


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
