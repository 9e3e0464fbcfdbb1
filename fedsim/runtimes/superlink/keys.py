"""Certificates and keys."""

import datetime
import ipaddress
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from fedsim.core.errors import InputError
from fedsim.core.storage.atomic import write_secret
from fedsim.core.storage.text_files import read_bytes

AUTHORITY, CERTIFICATE, SERVER_KEY, DEVICE_KEY = "ca.crt", "server.crt", "server.key", "device.key"

_VALID = datetime.timedelta(days=3650)
_CLOCK_SLACK = datetime.timedelta(days=2)
_MOST_KEY_BYTES = 1000


def write_certificates(folder: Path, hosts: Iterable[str]) -> None:
    """A new authority and the one certificate that it ever signs: its own key is not kept."""
    authority, server = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))
    signing_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    root = _certificate("fedsim authority", authority, authority)
    root = root.add_extension(x509.BasicConstraints(True, 0), True).add_extension(
        signing_only, True
    )
    names = x509.SubjectAlternativeName([_name(h) for h in dict.fromkeys([*hosts, "127.0.0.1"])])
    leaf = _certificate("fedsim server", server, authority).add_extension(names, False)
    leaf = leaf.add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
    for name, builder in ((AUTHORITY, root), (CERTIFICATE, leaf)):
        signed = builder.sign(authority, hashes.SHA256())
        (folder / name).write_bytes(signed.public_bytes(serialization.Encoding.PEM))
    write_secret(folder / SERVER_KEY, _private_bytes(server, serialization.PrivateFormat.PKCS8))


def write_device_key(folder: Path) -> None:
    key = ec.generate_private_key(ec.SECP256R1())
    write_secret(folder / DEVICE_KEY, _private_bytes(key, serialization.PrivateFormat.OpenSSH))


def read_device_key(folder: Path) -> ec.EllipticCurvePrivateKey:
    with suppress(ValueError, TypeError):
        key = serialization.load_ssh_private_key(read_bytes(folder / DEVICE_KEY), None)
        if isinstance(key, ec.EllipticCurvePrivateKey):
            return key
    raise InputError(
        f"{folder / DEVICE_KEY} is damaged. Delete it, and get a token for a new key from "
        "`fedsim deploy token`."
    )


def public_bytes(key: ec.EllipticCurvePrivateKey) -> bytes:
    """In the form that a SuperLink registers."""
    return key.public_key().public_bytes(
        serialization.Encoding.PEM, serialization.PublicFormat.SubjectPublicKeyInfo
    )


def is_public_key(content: bytes) -> bool:
    with suppress(ValueError, UnsupportedAlgorithm):
        key = serialization.load_pem_public_key(content)
        return isinstance(key, ec.EllipticCurvePublicKey) and len(content) < _MOST_KEY_BYTES
    return False


def _certificate(
    name: str, subject: ec.EllipticCurvePrivateKey, issuer: ec.EllipticCurvePrivateKey
) -> x509.CertificateBuilder:
    now, public = datetime.datetime.now(datetime.UTC), subject.public_key()
    return (
        x509.CertificateBuilder()
        .subject_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]))
        .issuer_name(x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "fedsim authority")]))
        .public_key(public)
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SLACK)
        .not_valid_after(now + _VALID)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(public), False)
        .add_extension(
            x509.AuthorityKeyIdentifier.from_issuer_public_key(issuer.public_key()), False
        )
    )


def _name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _private_bytes(key: ec.EllipticCurvePrivateKey, form: serialization.PrivateFormat) -> bytes:
    return key.private_bytes(serialization.Encoding.PEM, form, serialization.NoEncryption())
