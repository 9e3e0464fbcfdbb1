"""Compiling each kernel once for a machine, and loading it."""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import llvmlite
import numpy as np
import torch

from fedsim.core.locations import cache_folder
from fedsim.core.storage.atomic import write_atomically
from fedsim.training.backends.compiled.llvm.emitter import emit_each, emit_kernel
from fedsim.training.backends.compiled.llvm.target import Target

if TYPE_CHECKING:
    import llvmlite.binding as llvm

_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK = threading.RLock()
_KERNEL = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)


class Kernel(NamedTuple):
    body: Callable[..., None]
    form: Any = None
    """The body's keyword argument `form`, if it has one. Its `repr` must say all of it."""

    def emit(self, name: str, target: Target, real_bits: int) -> str:
        body = self.body if self.form is None else partial(self.body, form=self.form)
        return emit_kernel(name, body, real_bits, target.vector_bits, target.registers)


@cache
def _parallel_for() -> Callable[..., int]:
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of PyTorch's stable C interface
    function.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
    return function


class Library:
    """Machine code in this process's memory."""

    def __init__(self, target: Target, real_bits: int) -> None:
        import llvmlite.binding as llvm

        self._target, self._real_bits = target, real_bits
        self._addresses: dict[Kernel, int] = {}
        with _LOCK:
            self._machine = target.machine()
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
            self._each = self._loaded("each", emit_each)

    def address(self, kernel: Kernel) -> int:
        if kernel not in self._addresses:
            emit = partial(kernel.emit, target=self._target, real_bits=self._real_bits)
            with _LOCK:
                description = repr((kernel.body.__name__, kernel.form))
                self._addresses[kernel] = self._addresses.get(kernel) or self._loaded(
                    description, emit
                )
        return self._addresses[kernel]

    def call(self, kernel: Kernel, arguments: list[int]) -> None:
        """On this thread, without the GIL."""
        words = np.array(arguments, np.int64)
        _KERNEL(self.address(kernel))(words.ctypes.data, 0)

    def call_in_parallel(self, kernel: Kernel, arguments: list[list[int]]) -> None:
        """Once for each list of arguments, on PyTorch's threads and without the GIL.

        Threads of our own would compete with those, which spin for a while after each operator.
        """
        words, address = np.array(arguments, np.int64), self.address(kernel)
        calls = np.array([(address, row.ctypes.data) for row in words], np.int64)
        if _parallel_for()(0, len(calls), 1, self._each, calls.ctypes.data):
            raise RuntimeError("PyTorch could not start its threads")

    def _loaded(self, description: str, emit: Callable[[str], str]) -> int:
        import llvmlite.binding as llvm

        about = self._target, self._real_bits, llvmlite.__version__, _source_digest(), description
        key = hashlib.sha256(repr(about).encode()).hexdigest()[:32]
        name = f"fedsim_{key}"
        code = _cached(key, lambda: self._machine.emit_object(optimised(emit(name), self._machine)))
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()
        return int(self._engine.get_function_address(name))


@cache
def library_for(target: Target, real_bits: int) -> Library:
    return Library(target, real_bits)


def optimised(text: str, machine: "llvm.TargetMachine") -> "llvm.ModuleRef":
    import llvmlite.binding as llvm

    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # The kernels come vectorised and unrolled, so only their variables need moving to registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


@cache
def _source_digest() -> str:
    sources = sorted(Path(__file__).parents[1].glob("*/*.py"))
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _cached(key: str, compile: Callable[[], bytes]) -> bytes:
    """A file appears whole or not at all, and begins with its checksum, so runs need no lock."""
    path = cache_folder("kernels") / key
    with suppress(OSError):
        stored = path.read_bytes()
        if _checksum(key, stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code = compile()
    with suppress(OSError):  # without a cache, each run compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(key, code) + code)
    return code


def _checksum(key: str, code: bytes) -> bytes:
    return hashlib.sha256(key.encode() + code).digest()
