"""The certificate authorities that a device trusts.

The server lists its present one and, during a rotation, the next. A device gets that list over a
connection that an authority it already trusts has vouched for.
"""

import logging

from cryptography import x509
from cryptography.hazmat.primitives.serialization import Encoding

from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.text_files import read_bytes
from fedsim.runtimes.flower_internals.fleet import digest_of
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.device_bundle import DeviceBundle

logger = logging.getLogger(__name__)


def canonical(listed: bytes) -> bytes:
    """Whatever its line ends. Raises `ValueError` if the list is not one of certificates."""
    certificates = x509.load_pem_x509_certificates(listed)
    return b"".join(certificate.public_bytes(Encoding.PEM) for certificate in certificates)


class Authorities:
    def __init__(self, bundle: DeviceBundle) -> None:
        self._given = read_bytes(bundle.folder / keys.AUTHORITY)
        # Named so that an authority that the owner copies in replaces all that were learnt.
        self._learnt = bundle.state / f"authorities-{digest_of(self._given)}.crt"

    def read(self) -> bytes:
        return canonical(read_bytes(self._learnt) if self._learnt.exists() else self._given)

    def update(self, listed: bytes) -> None:
        write_atomically(self._learnt, canonical(listed))
        logger.warning("The server's certificate authorities have changed.")
