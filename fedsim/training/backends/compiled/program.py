"""Programs: lists of kernel calls, whose arguments may depend on the client and the step."""

import struct
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from fedsim.training.backends.compiled.llvm.emitter import LONG, Emitter, Integers, Value, Variable
from fedsim.training.backends.compiled.llvm.library import Kernel, Library
from fedsim.training.graphs.views import View

Memory: TypeAlias = NDArray[Any]

_FIELDS = {
    # Addresses. Zero stands for an array that is absent.
    "inputs": "i8",  # the samples, a row each
    "targets": "i8",
    "rows": "i8",  # which of them to take, in order
    "seeds": "i8",  # one for each of them, in place of the step's
    "outputs": "i8",  # where predictions go
    "start": "i8",  # this and the next five are vectors of parameters, in PyTorch's order
    "result": "i8",
    "sum": "i8",  # to which weight * (result - start) is added
    "offset": "i8",  # the objective's own terms have the gradient curvature * weights + offset
    "gradient_in": "i8",  # what earlier jobs have added up
    "gradient_out": "i8",
    "moments_in": "i8",  # the optimiser's state
    "moments_out": "i8",
    "buffers_in": "i8",
    "buffers_out": "i8",
    "programs": "i8",  # by the number of samples, that for a slice
    # What to do.
    "samples": "i8",
    "width": "i8",  # the samples of a step
    "remaining": "i8",  # the samples from the job's first to the end of the pass
    "slice": "i8",  # the most samples in the network at once
    "seed": "u8",
    "step": "i8",  # how many the optimiser has begun
    "minus_lr": "f8",
    "curvature": "f8",
    "weight": "i8",  # the address of one real
    "slice_weight": "f8",  # of each slice's loss; zero stands for the slice's share of its step
    # Set as the job runs.
    "batch": "i8",  # the samples in the network
    "position": "i8",  # the place of the first of them in their step
    "done": "i8",  # and in the job
    "accumulates": "i8",  # whether the gradient holds earlier samples of this step
    "share": "f8",  # a sample's weight in the step's loss
    "loss": "f8",
    "norm": "f8",  # of the objective's gradient
    "fault": "i8",  # whether an index or an integer was out of range
    "workspace": "i8",  # the address of its thread's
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
Argument: TypeAlias = Field | View | Memory | float
"""A view is of a `Buffer`, and stands for the address of its first number."""


@dataclass(eq=False, slots=True)
class Buffer:
    size: int
    place: int | None = None
    """In the workspace, in numbers. Those of a plan of memory lie below zero."""
    outside: str | None = None
    """If it lies elsewhere, the job's field that has its address."""


def address_of(name: str) -> Field:
    """For a kernel that writes to the job."""
    return Field("address") + 8 * PLACES[name]


class KernelCall(NamedTuple):
    kernel: Kernel
    arguments: tuple[Argument, ...]
    condition: tuple[str, bool] | None = None

    def when(self, field: str) -> "KernelCall":
        """Only in jobs where this field is not zero."""
        return self._replace(condition=(field, True))

    def unless(self, field: str) -> "KernelCall":
        return self._replace(condition=(field, False))


MOST_ARGUMENTS = 64


def kernel(body: Callable[..., None]) -> Callable[..., KernelCall]:
    """The result makes a `KernelCall` of the arguments of `body`, less the emitter."""
    return lambda *arguments, form=None: KernelCall(Kernel(body, form), arguments)


@kernel
def _run_fixed(k: Emitter, table: Integers, workspace: Value) -> None:
    """The table has the number of calls, and for each its kernel, its length and its arguments."""
    cursor = Variable(k.constant(1, LONG))
    for _ in k.range(0, table[0]):
        call = table + cursor.value
        cursor.value += 2 + call[1]
        k.call(call[0], call + 2, workspace)


class Program:
    """Calls as the table that the driver reads: their number, and then for each of them

    kernel, condition's field, whether it must be zero, number of arguments,
    and (constant, factor, field) for each argument.

    Calls that read nothing of the job, as nearly all of a graph's, go into tables of their own.
    """

    def __init__(self, calls: Iterable[KernelCall], library: Library, itemsize: int) -> None:
        self._library, self._itemsize = library, itemsize
        self._pointed_to: dict[int, tuple[Memory, int]] = {}
        words = [0]
        for is_fixed, run in groupby(calls, _is_fixed):
            for call in [self._as_one(list(run))] if is_fixed else run:
                field, must_be_set = call.condition or ("address", True)
                words[0] += 1
                words += [library.address(call.kernel), PLACES[field], not must_be_set]
                words += [len(call.arguments)]
                words += [word for argument in call.arguments for word in self._varying(argument)]
        self.address = self._fixed(np.array(words, np.int64))

    def _as_one(self, calls: list[KernelCall]) -> KernelCall:
        words = [len(calls)]
        for call in calls:
            words += [self._library.address(call.kernel), len(call.arguments)]
            words += [n if type(n) is int else self._fixed(n) for n in call.arguments]
        return _run_fixed(np.array(words, np.int64), Field("workspace"))

    def _varying(self, argument: Argument) -> tuple[int, int, int]:
        if isinstance(argument, Field):
            return argument.constant, argument.factor, PLACES[argument.name]
        if isinstance(argument, View):
            return self._fixed(argument), 1, PLACES[argument.base.outside or "workspace"]
        return self._fixed(argument), 0, 0

    def _fixed(self, argument: Any) -> int:
        if isinstance(argument, View):
            return int((argument.base.place + argument.offset) * self._itemsize)
        if isinstance(argument, np.ndarray):
            if id(argument) not in self._pointed_to:
                self._pointed_to[id(argument)] = argument, argument.ctypes.data
            return self._pointed_to[id(argument)][1]
        if isinstance(argument, float):
            return int(struct.unpack("q", struct.pack("d", argument))[0])
        return int(argument)


def _is_fixed(call: KernelCall) -> bool:
    return call.condition is None and not any(
        type(argument) is Field or (type(argument) is View and argument.base.outside)
        for argument in call.arguments
    )
