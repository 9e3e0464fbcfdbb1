"""Shamir's sharing of 32-byte secrets. Client c holds the polynomial's value at c + 1."""

import math
import secrets
from collections.abc import Collection, Iterable
from functools import lru_cache

_PRIME = 2**256 + 297
SECRET_BYTES, SHARE_BYTES = 32, 33


def split(secret: bytes, threshold: int, holders: Iterable[int]) -> dict[int, bytes]:
    """Any `threshold` of the shares give the secret, and fewer say nothing of it."""
    coefficients = [
        *(secrets.randbelow(_PRIME) for _ in range(threshold - 1)),
        int.from_bytes(secret),
    ]

    def value_at(point: int) -> int:
        value = 0
        for coefficient in coefficients:
            value = value * point + coefficient
        return value % _PRIME

    return {holder: value_at(holder + 1).to_bytes(SHARE_BYTES) for holder in holders}


def combine(shares: dict[int, bytes]) -> bytes:
    weights = _lagrange_weights(tuple(shares))
    total = sum(w * int.from_bytes(s) for w, s in zip(weights, shares.values(), strict=True))
    return (total % _PRIME).to_bytes(SHARE_BYTES)[-SECRET_BYTES:]


@lru_cache(1)  # a round's secrets all come from the same holders
def _lagrange_weights(holders: Collection[int]) -> list[int]:
    return [
        math.prod(other + 1 for other in holders if other != own)
        * pow(math.prod(other - own for other in holders if other != own), -1, _PRIME)
        % _PRIME
        for own in holders
    ]
