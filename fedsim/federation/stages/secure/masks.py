"""Fixed-point numbers modulo 2^64, and the masks that hide them."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import NDArray

Residues = NDArray[np.int64]
"""Sums of these wrap around."""

LARGEST = 2.0**20
RESOLUTION = 2.0**-42


def quantise(values: NDArray[np.float64], share: float) -> Residues:
    """The shares add up to at most 1, so a sum stays near 2^62 however many clients there are."""
    return np.rint(values * (share / RESOLUTION)).astype(np.int64)


def agreed_key(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    return HKDF(hashes.SHA256(), 32, None, b"fedsim " + purpose).derive(secret)


def expand(seed: bytes, size: int) -> Residues:
    """AES-256 in counter mode. Each seed is used for one mask."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(8 * size)), "<i8")


def pairwise_masks(
    client: int, key: X25519PrivateKey, peers: dict[int, bytes], size: int
) -> Residues:
    """Of each pair, one adds their common mask and the other subtracts it."""
    total = np.zeros(size, np.int64)
    for peer, public in peers.items():
        if peer != client:
            combine = np.add if peer < client else np.subtract
            combine(total, expand(agreed_key(key, public, b"mask"), size), out=total)
    return total
