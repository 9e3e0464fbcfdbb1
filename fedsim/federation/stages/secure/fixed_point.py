"""Vectors of fixed-point numbers whose sums wrap around, so that a uniform mask hides them."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Residues = NDArray[np.int64]
"""A word for each narrow number, and then the low and the high word of each wide one."""

_WORD = 2.0**64


class Format(NamedTuple):
    """A cohort's shares add up to at most 1, so no sum of values up to `largest` wraps."""

    largest: float
    resolution: float


NARROW = Format(largest=2.0**20, resolution=2.0**-42)
WIDE = Format(largest=2.0**64, resolution=2.0**-62)


@dataclass(frozen=True)
class Ring:
    """So many numbers modulo 2^64, followed by so many modulo 2^128."""

    narrow: int
    wide: int = 0

    @property
    def words(self) -> int:
        return self.narrow + 2 * self.wide

    def zeros(self) -> Residues:
        return np.zeros(self.words, np.int64)

    def add(self, total: Residues, term: Residues) -> None:
        total += term
        if self.wide:
            total[self.narrow + 1 :: 2] += self._low(total) < self._low(term)

    def subtract(self, total: Residues, term: Residues) -> None:
        if self.wide:
            total[self.narrow + 1 :: 2] -= self._low(total) < self._low(term)
        total -= term

    def encode(self, values: NDArray[np.float64], share: float) -> Residues:
        narrow, wide = np.split(values, [self.narrow])
        residues = self.zeros()
        residues[: self.narrow] = np.rint(narrow * (share / NARROW.resolution))
        high, low = np.divmod(np.rint(np.abs(wide) * (share / WIDE.resolution)), _WORD)
        magnitudes = np.stack([low, high], axis=1).astype(np.uint64)
        residues[self.narrow :] = _negated(magnitudes, wide < 0).view(np.int64).ravel()
        return residues

    def decode(self, residues: Residues) -> NDArray[np.float64]:
        narrow, pairs = residues[: self.narrow], residues[self.narrow :].reshape(-1, 2)
        is_negative = pairs[:, 1] < 0
        low, high = _negated(pairs.view(np.uint64), is_negative).T
        wide = np.where(is_negative, -1, 1) * (high * _WORD + low)
        return np.concatenate([narrow * NARROW.resolution, wide * WIDE.resolution])

    def _low(self, residues: Residues) -> NDArray[np.uint64]:
        return residues[self.narrow :: 2].view(np.uint64)


def _negated(pairs: NDArray[np.uint64], chosen: NDArray[np.bool_]) -> NDArray[np.uint64]:
    """With the two's complement of the chosen rows, each a low and a high word."""
    low, high = pairs.T
    complement = np.stack([-low, ~high + (low == 0)], axis=1)
    return np.where(chosen[:, None], complement, pairs)
