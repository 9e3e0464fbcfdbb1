"""The processor that kernels are compiled for."""

import os
from dataclasses import dataclass
from typing import TYPE_CHECKING

from fedsim.core.errors import InputError

if TYPE_CHECKING:  # loading LLVM takes 60 MB, which a process that compiles nothing is spared
    import llvmlite.binding as llvm

_LIMIT = "FEDSIM_VECTOR_BITS"


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: str
    vector_bits: int
    registers: int
    """How many vectors the processor holds."""

    @classmethod
    def of_host(cls) -> "Target":
        """With its widest vectors, unless the environment asks for narrower ones."""
        import llvmlite.binding as llvm

        if (limit := os.environ.get(_LIMIT) or "512") not in ("128", "256", "512"):
            raise InputError(f"{_LIMIT} is '{limit}'. Set it to 128, 256 or 512, or unset it.")
        triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
        for name in features:
            features[name] &= limit == "512" or not name.startswith(("avx512", "avx10"))
        has_avx512 = features.get("avx512f", False)
        bits = min(int(limit), 512 if has_avx512 else 256 if features.get("avx") else 128)
        registers = 16 if triple.startswith("x86") and not has_avx512 else 32
        return cls(triple, llvm.get_host_cpu_name(), features.flatten(), bits, registers)

    def machine(self) -> "llvm.TargetMachine":
        import llvmlite.binding as llvm

        llvm.initialize_all_targets()
        llvm.initialize_all_asmprinters()
        target = llvm.Target.from_triple(self.triple)
        return target.create_target_machine(self.cpu, self.features, opt=2, jit=True)
