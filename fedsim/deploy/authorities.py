"""The certificate authorities that a device trusts.

The server lists its present one and, during a rotation, the next. A device reads that list over a
connection that an authority it already trusts has vouched for.
"""

import hashlib
import logging

from cryptography import x509

from fedsim.core.storage.atomic import write_atomically
from fedsim.core.storage.text_files import read_bytes
from fedsim.runtimes.superlink import keys
from fedsim.runtimes.superlink.device_bundle import DeviceBundle

logger = logging.getLogger(__name__)

ROUTE = "/authorities"


class Authorities:
    def __init__(self, bundle: DeviceBundle) -> None:
        self._given = read_bytes(bundle.folder / keys.AUTHORITY)
        # Named so that an authority that the owner copies in replaces all that were learnt.
        digest = hashlib.sha256(self._given).hexdigest()[:16]
        self._learnt = bundle.state / f"authorities-{digest}.crt"

    def read(self) -> bytes:
        return read_bytes(self._learnt) if self._learnt.exists() else self._given

    def update(self, listed: bytes) -> bool:
        """Whether the list is new. Raises `ValueError` if it is not one of certificates."""
        certificates = x509.load_pem_x509_certificates
        if certificates(listed) == certificates(self.read()):
            return False
        write_atomically(self._learnt, listed)
        logger.warning("The server's certificate authorities have changed.")
        return True
