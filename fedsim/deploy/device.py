"""`fedsim deploy join`: stays connected to the server, and answers its messages."""

import logging
import re
import time
from contextlib import closing, suppress
from pathlib import Path

import httpx

from fedsim.core.errors import InputError, RefusalError, RunError, TurnedAwayError, printable
from fedsim.core.logs import also_logging_to, rotating_log
from fedsim.core.storage.folders import locked
from fedsim.deploy.addresses import Address
from fedsim.deploy.authorities import Authorities
from fedsim.deploy.connection import Connection, Worker
from fedsim.deploy.device_app import Device
from fedsim.deploy.heartbeat import Heartbeat
from fedsim.experiments.runs.signals import Signals
from fedsim.runtimes.flower_internals.fleet import Fleet, UnknownKeyError
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.device_bundle import TOKEN, DeviceBundle
from fedsim.runtimes.superlink.polling import Patience
from fedsim.training.process import training_process

logger = logging.getLogger(__name__)

_LONGEST_PAUSE = 3


def join(folder: Path, data: Path | None, server: str | None) -> None:
    """Runs until a signal ends it, or the server turns this device away."""
    bundle = DeviceBundle(folder)
    settings = bundle.settings()
    address = Address.parse(server or settings.server)
    with (
        Signals().handled(),
        training_process(settings.max_threads),
        locked(bundle.state),
        also_logging_to(rotating_log(bundle.state / "device.log")),
    ):
        device = Device(bundle, data)
        logger.warning("This device has %s.", device.check_data())
        stay_connected(bundle, address, device)


def stay_connected(bundle: DeviceBundle, address: Address, worker: Worker) -> None:
    key, patience, said = bundle.key(), Patience(_LONGEST_PAUSE), ""

    def connect() -> Fleet:
        return Fleet(str(address), Authorities(bundle).read(), key)

    def say(news: str) -> None:
        nonlocal said
        if news != said:
            logger.warning("%s", said := news)

    try:
        heartbeat = Heartbeat(bundle, connect)
    except ValueError as error:
        raise InputError(f"{keys.AUTHORITY} is damaged. Copy it from the server again.") from error
    connection = Connection(worker, heartbeat)
    while True:
        heartbeat.note_progress()
        node = None
        with closing(connect()) as fleet:
            try:
                node = _activate(fleet, bundle, address)
                say(f"Joined the server at {address}.")
                connection.serve(fleet, node)
            except httpx.HTTPError as error:
                if node is None:
                    say(f"{_passing_problem(error, address)} Trying again.")
                else:  # joining again will tell what is wrong, if it lasts
                    patience = Patience(_LONGEST_PAUSE)
            except KeyboardInterrupt:
                if node is not None:
                    with suppress(httpx.HTTPError):
                        fleet.deactivate(node)
                raise
        time.sleep(max(0.2, patience.next_wait()))


def _activate(fleet: Fleet, bundle: DeviceBundle, address: Address) -> int:
    """A key that the server does not know is enrolled with the bundle's token."""
    with suppress(UnknownKeyError):
        return fleet.activate()
    reason = "it was never added, or was revoked"
    if (token := bundle.token()) is not None:
        try:
            fleet.enrol(token)
            logger.warning("The server has taken this device's new key.")
            return fleet.activate()
        except (RefusalError, UnknownKeyError) as refusal:
            reason = printable(str(refusal)) or reason
    raise TurnedAwayError(
        f"The server at {address} does not know this device's key: {reason}. Its operator can give "
        f"you a new {TOKEN} with `fedsim deploy token`, or a bundle with `fedsim deploy add`."
    )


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
