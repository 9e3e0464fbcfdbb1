"""Programs: lists of kernel calls, whose arguments may depend on the client and the step."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Memory: TypeAlias = NDArray[Any]

_FIELDS = {
    # Addresses. Zero stands for an array that is absent.
    "inputs": "i8",  # the samples, a row each
    "targets": "i8",
    "rows": "i8",  # which of them to take, in order
    "outputs": "i8",  # where predictions go
    "start": "i8",  # this and the next five are vectors of parameters, in PyTorch's order
    "result": "i8",
    "sum": "i8",  # to which weight * (result - start) is added
    "offset": "i8",  # the objective's own terms have the gradient curvature * weights + offset
    "gradient_in": "i8",  # what earlier jobs have added up
    "gradient_out": "i8",
    "moments_in": "i8",  # the optimiser's state
    "moments_out": "i8",
    # What to do.
    "samples": "i8",
    "width": "i8",  # the samples of a step
    "remaining": "i8",  # the samples from the job's first to the end of the pass
    "slice": "i8",  # the most samples in the network at once
    "training": "i8",
    "seed": "u8",
    "step": "i8",  # how many the optimiser has begun
    "minus_lr": "f8",
    "curvature": "f8",
    "weight": "f8",
    # Set as the job runs.
    "batch": "i8",  # the samples in the network
    "position": "i8",  # the place of the first of them in their step
    "done": "i8",  # and in the job
    "accumulates": "i8",  # whether the gradient holds earlier samples of this step
    "share": "f8",  # a sample's weight in the step's loss
    "loss": "f8",
    "norm": "f8",  # of the objective's gradient
    "address": "i8",  # of the job itself
}
JOB = np.dtype(list(_FIELDS.items()))
"""One client's share of a call of the driver."""
PLACES = {name: place for place, name in enumerate(_FIELDS)}


@dataclass(frozen=True)
class Field:
    """The argument `constant + factor * job[name]`."""

    name: str
    factor: int = 1
    constant: int = 0

    def __mul__(self, factor: int) -> "Field":
        return Field(self.name, self.factor * factor, self.constant * factor)

    def __add__(self, constant: int) -> "Field":
        return replace(self, constant=self.constant + constant)


BATCH = Field("batch")
Argument: TypeAlias = Field | Memory | float


def address_of(name: str) -> Field:
    """For a kernel that writes to the job."""
    return Field("address") + 8 * PLACES[name]


@dataclass(frozen=True)
class KernelCall:
    kernel: str
    arguments: tuple[Argument, ...]
    condition: tuple[str, bool] = ("address", True)

    def when(self, field: str) -> "KernelCall":
        """Only in jobs where this field is not zero."""
        return replace(self, condition=(field, True))

    def unless(self, field: str) -> "KernelCall":
        return replace(self, condition=(field, False))


KERNELS: dict[str, Callable[..., None]] = {}
MOST_ARGUMENTS = 16


def kernel(body: Callable[..., None], name: str = "") -> Callable[..., KernelCall]:
    """Have `body` compiled. The result makes a `KernelCall` of its arguments, less the emitter."""
    name = f"fedsim_{name or body.__name__}"
    KERNELS[name] = body
    return lambda *arguments: KernelCall(name, arguments)


class Program:
    """Calls as the table that the driver reads: their number, and then for each of them

    kernel, condition's field, whether it must be zero, number of arguments,
    and (constant, factor, field) for each argument.
    """

    def __init__(self, calls: Iterable[KernelCall], addresses: dict[str, int]) -> None:
        self._calls = list(calls)  # which keep the memory that the table points to
        words = [len(self._calls)]
        for call in self._calls:
            field, must_be_set = call.condition
            words += [addresses[call.kernel], PLACES[field], not must_be_set, len(call.arguments)]
            words += [word for argument in call.arguments for word in _encoded(argument)]
        self._table = np.array(words, np.int64)
        self.address = int(self._table.ctypes.data)


def _encoded(argument: Argument) -> tuple[int, int, int]:
    if isinstance(argument, Field):
        return argument.constant, argument.factor, PLACES[argument.name]
    if isinstance(argument, np.ndarray):
        return argument.ctypes.data, 0, 0
    if isinstance(argument, float):
        return struct.unpack("q", struct.pack("d", argument))[0], 0, 0
    return argument, 0, 0
