"""`fedsim deploy rotate`: a new authority and certificate, which devices learn of beforehand."""

import datetime
import shutil
import time
from collections.abc import Iterator

from cryptography import x509

from fedsim.core.errors import RunError, abridge
from fedsim.core.storage.atomic import atomic_folder, write_secret
from fedsim.core.storage.text_files import read_bytes
from fedsim.deploy import compose
from fedsim.deploy.server_bundle import ServerBundle
from fedsim.runtimes.superlink import keys

_PATIENCE_SECONDS = 45
_FILES = keys.SERVER_KEY, keys.CERTIFICATE, keys.AUTHORITY


def rotate(bundle: ServerBundle, waits: bool) -> None:
    """A call that was cut short, or that found a device absent, is taken up by the next."""
    if not (following := bundle.next_certificates).exists():
        with atomic_folder(following) as folder:
            hosts = [bundle.settings().host, *_hosts(bundle), compose.FLEET_HOST]
            keys.write_certificates(folder, hosts)
    since = time.monotonic()
    while waits and (unaware := _unaware(bundle)):
        if bundle.status() is None or time.monotonic() - since > _PATIENCE_SECONDS:
            raise RunError(
                f"The new certificate is ready, but {abridge(unaware)} cannot have learnt of it "
                "yet. Run this again with the server running and them online. Or give --now, and "
                f"copy the server's {keys.AUTHORITY} to them."
            )
        time.sleep(0.5)
    for name in _FILES:
        write_secret(bundle.folder / name, read_bytes(following / name))
    shutil.rmtree(following.rename(following.with_name(".old-certificates")))


def expiry(bundle: ServerBundle) -> datetime.date:
    return _certificate(bundle).not_valid_after_utc.date()


def _unaware(bundle: ServerBundle) -> list[str]:
    status = bundle.status()
    return [name for name in bundle.devices() if not status or name not in status.know_of_rotation]


def _certificate(bundle: ServerBundle) -> x509.Certificate:
    return x509.load_pem_x509_certificate(read_bytes(bundle.folder / keys.CERTIFICATE))


def _hosts(bundle: ServerBundle) -> Iterator[str]:
    names = _certificate(bundle).extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return (str(name.value) for name in names.value)
