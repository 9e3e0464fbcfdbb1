"""The masks that hide an update."""

import numpy as np
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedsim.federation.stages.secure.fixed_point import Residues, Ring


def agreed_key(own: X25519PrivateKey, other: bytes, purpose: bytes) -> bytes:
    secret = own.exchange(X25519PublicKey.from_public_bytes(other))
    return HKDF(hashes.SHA256(), 32, None, b"fedsim " + purpose).derive(secret)


def expand(seed: bytes, words: int) -> Residues:
    """AES-256 in counter mode. Each seed is used for one mask."""
    stream = Cipher(algorithms.AES(seed), modes.CTR(bytes(16))).encryptor()
    return np.frombuffer(stream.update(bytes(8 * words)), "<i8")


def pairwise_masks(
    client: int, key: X25519PrivateKey, peers: dict[int, bytes], ring: Ring
) -> Residues:
    """Of each pair, one adds their common mask and the other subtracts it."""
    total = ring.zeros()
    for peer, public in peers.items():
        if peer != client:
            combine = ring.add if peer < client else ring.subtract
            combine(total, expand(agreed_key(key, public, b"mask"), ring.words))
    return total
