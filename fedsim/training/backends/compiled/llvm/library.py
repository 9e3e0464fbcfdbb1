"""Compiling a set of kernels once for a machine, and loading them."""

import ctypes
import hashlib
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import torch

from fedsim.core.locations import cache_folder
from fedsim.core.storage.atomic import write_atomically
from fedsim.training.backends.compiled.llvm.emitter import EACH, emit_kernels
from fedsim.training.backends.compiled.llvm.target import Target

Kernels = dict[str, Callable[..., None]]

_DIGEST_BYTES = hashlib.sha256().digest_size
_LOCK = threading.Lock()


@cache
def _parallel_for() -> Callable[..., int]:
    function = ctypes.CDLL(torch._C.__file__).torch_parallel_for  # of PyTorch's stable C interface
    function.argtypes = [*[ctypes.c_int64] * 3, *[ctypes.c_void_p] * 2]
    return function


class Library:
    """Machine code in this process's memory."""

    def __init__(self, kernels: Kernels, target: Target, real_bits: int) -> None:
        self.target = target
        with _LOCK:
            code = _cached_object_code(kernels, target, real_bits)
            self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), target.machine())
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self._engine.finalize_object()
        self.addresses: dict[str, int] = {n: self._engine.get_function_address(n) for n in kernels}

        self._each = self._engine.get_function_address(EACH)

    def call_in_parallel(self, kernel: str, arguments: list[list[int]]) -> None:
        """Once for each list of arguments, on PyTorch's threads and without the GIL.

        Threads of our own would compete with those, which spin for a while after each operator.
        """
        words = np.array(arguments, np.int64)
        calls = np.array([(self.addresses[kernel], row.ctypes.data) for row in words], np.int64)
        if _parallel_for()(0, len(calls), 1, self._each, calls.ctypes.data):
            raise RuntimeError("PyTorch could not start its threads")


def optimised_module(kernels: Kernels, target: Target, real_bits: int) -> llvm.ModuleRef:
    machine = target.machine()
    text = emit_kernels(kernels, real_bits, target.vector_bits, target.registers)
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    module.verify()
    # The kernels come vectorised and unrolled, so only their variables need moving to registers.
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    return module


def _cached_object_code(kernels: Kernels, target: Target, real_bits: int) -> bytes:
    """A file appears whole or not at all, and begins with its checksum, so runs need no lock."""
    key = hashlib.sha256(repr((target, real_bits, llvmlite.__version__, list(kernels))).encode())
    package = Path(__file__).parents[1]
    for source in sorted(package.rglob("*.py")):
        key.update(source.read_bytes())
    path = cache_folder("kernels") / key.hexdigest()[:32]
    with suppress(OSError):
        stored = path.read_bytes()
        if _checksum(key.digest(), stored[_DIGEST_BYTES:]) == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    code: bytes = target.machine().emit_object(optimised_module(kernels, target, real_bits))
    with suppress(OSError):  # without a cache, each run compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, _checksum(key.digest(), code) + code)
    return code


def _checksum(key: bytes, code: bytes) -> bytes:
    return hashlib.sha256(key + code).digest()
