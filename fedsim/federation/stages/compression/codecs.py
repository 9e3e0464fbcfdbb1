"""The `[compression]` section: how a vector of the model's size is written in fewer bytes."""

import math
from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from pydantic import Field
from torch import Tensor
from torch.nn import functional

from fedsim.core.options import Options

Code = dict[str, Tensor]
"""Named parts, each with a row a client."""

_BUCKET = 512


class Codec(Options):
    error_feedback: bool | None

    @abstractmethod
    def encode(self, rows: Tensor, uniform: Callable[[], Tensor]) -> Code:
        """`uniform` draws numbers in [0, 1), shaped like `rows`."""

    @abstractmethod
    def decode(self, code: Code, like: Tensor) -> Tensor:
        """Rows with the length and type of the vector `like`."""

    @abstractmethod
    def size(self, like: Tensor) -> int:
        """The bytes of one vector on the wire."""

    @abstractmethod
    def describe(self) -> str: ...

    def to_wire(self, code: Code) -> Code:
        return code

    def from_wire(self, code: Code, like: Tensor) -> Code:
        return code


class Quantize(Codec):
    """Stochastic quantisation: each value is rounded at random, without bias, to a few levels.

    With s = 2^(bits-1) - 1, u uniform in [0, 1), and m the largest magnitude in each run of 512:

        x -> m floor(s x / m + u) / s

    With error feedback u is 1/2, so that the error cannot grow from round to round.

    Alistarh et al., "QSGD: Communication-Efficient SGD via Gradient Quantization and Encoding",
    NeurIPS 2017.
    """

    bits: int = Field(8, ge=2, le=8)
    """The bits of a value, with its sign."""
    error_feedback: bool | None = None
    """Add what rounding lost to the client's next message. Left out: only if the strategy keeps
    state on both the clients and the server, as SCAFFOLD, FedDyn and ADMM do."""

    @property
    def _levels(self) -> int:
        return (1 << self.bits - 1) - 1

    def encode(self, rows: Tensor, uniform: Callable[[], Tensor]) -> Code:
        buckets = _in_buckets(rows)
        scales = torch.maximum(buckets.amax(2, keepdim=True), -buckets.amin(2, keepdim=True))
        exact = buckets.div_(torch.where(scales > 0, scales, 1)).mul_(self._levels)
        levels = exact.flatten(1)[:, : rows.shape[1]].add_(uniform())
        codes = levels.floor_().clamp_(max=self._levels).nan_to_num_().add_(self._levels)
        return {"codes": codes.to(torch.uint8), "scales": scales}

    def decode(self, code: Code, like: Tensor) -> Tensor:
        levels = _in_buckets(code["codes"]).to(like.dtype).sub_(self._levels)
        return levels.mul_(code["scales"] / self._levels).flatten(1)[:, : len(like)]

    def size(self, like: Tensor) -> int:
        scales = math.ceil(len(like) / _BUCKET) * like.dtype.itemsize
        return math.ceil(len(like) * self.bits / 8) + scales

    def describe(self) -> str:
        return f"quantisation to {self.bits} bits"

    def to_wire(self, code: Code) -> Code:
        bits = np.unpackbits(code["codes"].cpu().numpy()[..., None], axis=2)[..., -self.bits :]
        return code | {"codes": torch.from_numpy(np.packbits(bits.reshape(len(bits), -1), axis=1))}

    def from_wire(self, code: Code, like: Tensor) -> Code:
        bits = np.unpackbits(code["codes"].numpy(), axis=1)[:, : len(like) * self.bits]
        codes = np.packbits(bits.reshape(1, len(like), self.bits), axis=2) >> 8 - self.bits
        scales = code["scales"].view(1, math.ceil(len(like) / _BUCKET), 1)
        return {"codes": torch.from_numpy(codes[..., 0]), "scales": scales}


class TopK(Codec):
    """Only the largest values are sent. With error feedback, the rest wait for a later round:

        sent = top_k(x + e),    e <- x + e - sent

    Limit: a value waits for about 1 / fraction rounds, and arrives as the sum of all those steps.
    Where one round nearly solves the local problem, that can overshoot; send more then.

    Stich, Cordonnier and Jaggi, "Sparsified SGD with Memory", NeurIPS 2018.
    """

    fraction: float = Field(0.1, gt=0, le=1)
    """The share of the values that are sent, each with a 4-byte index."""
    error_feedback: bool = True
    """Add what was left out to the client's next message."""

    def unused_options(self) -> dict[str, str]:
        return {"error_feedback": "nothing is left out"} if self.fraction == 1 else {}

    def _count(self, length: int) -> int:
        return min(length, max(1, round(self.fraction * length)))

    def encode(self, rows: Tensor, uniform: Callable[[], Tensor]) -> Code:
        places = rows.abs().topk(self._count(rows.shape[1]), sorted=False).indices
        return {"places": places.int(), "values": rows.gather(1, places)}

    def decode(self, code: Code, like: Tensor) -> Tensor:
        rows = like.new_zeros(len(code["values"]), len(like))
        return rows.scatter_(1, code["places"].long(), code["values"])

    def size(self, like: Tensor) -> int:
        return self._count(len(like)) * (4 + like.dtype.itemsize)

    def describe(self) -> str:
        return f"keeping the largest {100 * self.fraction:g}% of its values"


CODECS: dict[str, type[Codec]] = {"quantize": Quantize, "top-k": TopK}


def codec_of(section: dict[str, Any]) -> Codec:
    """From the section as a run folder stores it."""
    return CODECS[section["kind"]](**{k: v for k, v in section.items() if k != "kind"})


def _in_buckets(rows: Tensor) -> Tensor:
    """A copy."""
    return functional.pad(rows, (0, -rows.shape[1] % _BUCKET)).view(len(rows), -1, _BUCKET)
