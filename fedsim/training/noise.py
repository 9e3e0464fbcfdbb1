"""The randomness of differential privacy: from a secret key, or for research from a seed.

Each draw has a label, a public hash of what it is for. A source turns labels into numbers, so a
draw does not depend on the runtime, on what else was drawn, or on whether the run was resumed.
"""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from dataclasses import dataclass, field

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext, algorithms, modes
from numpy.typing import NDArray
from torch import Tensor

from fedsim.core.randomness import GOLDEN_GAMMA, seed_generator
from fedsim.core.systems import is_windows
from fedsim.training.backends.compiled.kernels.noise import add_noise
from fedsim.training.backends.compiled.llvm.library import library_for
from fedsim.training.backends.compiled.llvm.target import Target
from fedsim.training.process import share_rows

Bits = NDArray[np.uint64]

# Far coarser than float64 resolves a normal number, and far finer than training would notice.
_GRID_POINTS_A_DEVIATION = 2.0**20
_BLOCK_VALUES = {"cpu": 2**16, "cuda": 2**24}


class NoiseSource(ABC):
    @abstractmethod
    def bits(self, labels: Bits) -> Bits:
        """64 random bits for each label."""

    @abstractmethod
    def normal(self, labels: Bits, like: Tensor, wide: bool) -> Tensor:
        """Standard normal float64, with a row for each label, shaped like `like`."""

    def add_to(
        self, rows: Tensor, deviation: float | Tensor, labels: Bits, wide: bool = True
    ) -> Tensor:
        """Add Gaussian noise to `rows` in place. Rows of clients need `wide`; see `seed_generator`.

        Floats are not evenly spaced, so the low bits of a plain sum tell what the noise was added
        to (Mironov, CCS 2012). The sum is therefore taken in float64, and rounded to a grid that
        does not depend on the data.
        """
        spacing = _spacing(deviation, rows)
        count = max(1, _BLOCK_VALUES[rows.device.type] // max(1, rows.shape[1]))
        for first in range(0, len(rows), count):
            block = rows[first : first + count]
            normal = self.normal(labels[first : first + count], block, wide).to(rows.device)
            points = block.to(torch.float64, copy=True).div_(spacing)
            points.add_(normal, alpha=_GRID_POINTS_A_DEVIATION)
            block.copy_(points.round_().mul_(spacing))
        return rows


@dataclass(frozen=True)
class SeededNoise(NoiseSource):
    """Anyone with the scenario can draw it again, and take it off."""

    seed: int

    def bits(self, labels: Bits) -> Bits:
        return labels ^ np.uint64(self.seed * GOLDEN_GAMMA % 2**64)

    def normal(self, labels: Bits, like: Tensor, wide: bool) -> Tensor:
        rows, generator = torch.empty(like.shape, dtype=like.dtype), torch.Generator()
        for row, seed in zip(rows, self.bits(labels).tolist(), strict=True):
            seeded = seed_generator(generator, seed) if wide else generator.manual_seed(seed)
            row.normal_(generator=seeded)
        return rows.double()


@dataclass(frozen=True)
class SecretNoise(NoiseSource):
    """From AES-256."""

    key: str | None = field(repr=False)
    """In hexadecimal. Without one, each draw has a new key, and nobody can repeat it."""

    @classmethod
    def with_new_key(cls) -> "SecretNoise":
        return cls(secrets.token_hex(32))

    @property
    def fingerprint(self) -> str | None:
        """Tells keys apart, and tells nothing of them."""
        return self.key and hashlib.sha256(self.key.encode()).hexdigest()[:16]

    def bits(self, labels: Bits) -> Bits:
        # The second half of each block is a count that no stream of `normal` reaches.
        blocks = np.stack([labels, np.full_like(labels, 2**64 - 1)], axis=-1).astype("<u8")
        encrypted = Cipher(self._aes(), modes.ECB()).encryptor().update(blocks.tobytes())
        return np.frombuffer(encrypted, "<u8")[::2].reshape(labels.shape)

    def normal(self, labels: Bits, like: Tensor, wide: bool) -> Tensor:
        """By Box and Muller's method. Its radius comes from 63 bits, to resolve the far tails."""
        width, aes = like.shape[1], self._aes()
        pairs = (width + 1) // 2
        zeros, streams = bytes(16 * pairs), np.empty((len(labels), 2 * pairs), np.int64)
        for stream, label in zip(streams, labels.tolist(), strict=True):
            stream[:] = np.frombuffer(_stream(aes, label).update(zeros), "<i8")
        values = torch.from_numpy(streams).to(like.device).double().view(len(labels), 2, pairs)
        radii, angles = values[:, 0], values[:, 1].mul_(math.pi / 2**63)
        radii.abs_().add_(0.5).mul_(2.0**-63).log_().mul_(-2).sqrt_()
        cosines = angles.cos()
        angles.sin_().mul_(radii)
        radii.mul_(cosines)
        return values.flatten(1)[:, :width]

    def add_to(
        self, rows: Tensor, deviation: float | Tensor, labels: Bits, wide: bool = True
    ) -> Tensor:
        """On a CPU a kernel does the same, several times faster."""
        fits = rows.is_contiguous() and rows.dtype in (torch.float32, torch.float64)
        if not (fits and rows.is_cpu) or is_windows():
            return super().add_to(rows, deviation, labels, wide)
        library, aes, width = library_for(Target.of_host(), 64), self._aes(), rows.shape[1]
        spacings = _spacing(deviation, rows).expand(width).contiguous()
        kernel, first_row = add_noise(form=rows.itemsize).kernel, rows.data_ptr()
        points = int(np.float64(_GRID_POINTS_A_DEVIATION).view(np.int64))

        def add(places: list[int]) -> None:
            zeros = bytes(16 * ((width + 1) // 2))
            bits = np.empty(len(zeros) + 16, np.uint8)
            for place in places:
                _stream(aes, int(labels[place])).update_into(zeros, bits.data)
                row = first_row + place * width * rows.itemsize
                library.call(kernel, [row, width, bits.ctypes.data, spacings.data_ptr(), points])

        share_rows(add, rows)
        return rows

    def _aes(self) -> algorithms.AES256:
        return algorithms.AES256(bytes.fromhex(self.key) if self.key else secrets.token_bytes(32))


def _spacing(deviation: float | Tensor, rows: Tensor) -> Tensor:
    deviation = torch.as_tensor(deviation, dtype=torch.float64, device=rows.device)
    return deviation / _GRID_POINTS_A_DEVIATION


def _stream(aes: algorithms.AES256, label: int) -> CipherContext:
    return Cipher(aes, modes.CTR(label.to_bytes(8, "little") + bytes(8))).encryptor()


FRESH_NOISE = SecretNoise(None)
"""For real devices and their server, where a repeated round may have other clients or data."""
