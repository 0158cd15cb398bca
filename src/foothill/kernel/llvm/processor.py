"""The instruction sets that kernels are compiled for."""

import functools
import os
from dataclasses import dataclass

import llvmlite.binding as llvm

from foothill.kernel.ir import KernelError

CACHE_LINE = 64


@dataclass(frozen=True)
class Processor:
    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    lanes: int  # of 32 bits, in a vector register
    registers: int

    def masks(self, itemsize: int) -> bool:
        """Whether one instruction loads or stores some lanes of this size and leaves the others."""
        return "avx512bw" in self.features or ("avx2" in self.features and itemsize >= 4)


_X86 = "x86_64-unknown-linux-gnu"
_AVX2 = frozenset({"avx", "avx2", "fma", "f16c", "bmi", "bmi2"})
_AVX512 = _AVX2 | {"avx512f", "avx512bw", "avx512dq", "avx512vl"}

# The best first. Each has only the features that all processors of its kind have.
INSTRUCTION_SETS = {
    "avx512": Processor("avx512", _X86, "x86-64-v4", _AVX512, 16, 32),
    "avx2": Processor("avx2", _X86, "x86-64-v3", _AVX2, 8, 16),
    "neon": Processor("neon", "aarch64-unknown-linux-gnu", "generic", frozenset({"neon"}), 4, 32),
}


@functools.cache
def host() -> Processor:
    """This machine, or the lower instruction set that FOOTHILL_CPU names."""
    triple = llvm.get_process_triple()
    features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    usable = {name: kind for name, kind in INSTRUCTION_SETS.items() if kind.features <= features}
    if not usable:
        raise KernelError("foothill's kernels need a processor with AVX2, AVX-512 or NEON")
    wanted = os.environ.get("FOOTHILL_CPU")
    if not wanted:
        best = next(iter(usable.values()))
        return Processor(best.name, triple, llvm.get_host_cpu_name(), features, best.lanes, best.registers)
    if wanted not in usable:
        raise KernelError(f"FOOTHILL_CPU is {wanted!r}, but this machine runs only {' and '.join(usable)}")
    return usable[wanted]
