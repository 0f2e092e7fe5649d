"""The CPU that code is generated for."""

from __future__ import annotations

import functools
import os
from typing import NamedTuple

import llvmlite.binding as llvm

from singe.core.errors import ArgumentError

# Published peaks put these at twice their float32 rate. Intel's and Apple's CPUs have the same
# instructions, and run them at half of it.
_FAST_AT_BFLOAT16 = ("znver4", "znver5", "neoverse-v1", "neoverse-v2", "grace")


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 elements in a vector register."""
    registers: int
    has_fma: bool
    threads: int = 1
    """Decides how a product's results are dealt into tasks, and never the order of a sum."""
    any_size: bool = False
    """Whether kernels take their sizes and strides as run-time parameters."""
    keeps_denormals: bool = False
    """As NumPy does. Otherwise they count as zero, since some CPUs are very slow with them."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_wasm(self) -> bool:
        return self.triple.startswith("wasm32")

    def has_registers_for(self, rows: int, vectors: int, bfloat16: bool = False) -> bool:
        """Whether a product's tile of sums fits, with the operands of one term."""
        spare = 3 if bfloat16 else 1 if self.has_fma else 2
        if self.is_wasm:  # V8 does all of an iteration's loads before its arithmetic
            spare += rows
        return (rows + 1) * vectors + spare <= self.registers

    @property
    def has_bfloat16(self) -> bool:
        """Whether it has an instruction that multiplies pairs of bfloat16."""
        features = self.features.split(",")
        if self.is_x86:  # a virtual machine may hide it
            return "+avx512bf16" in features
        return "+bf16" in features or self.cpu in _FAST_AT_BFLOAT16

    @property
    def is_fast_at_bfloat16(self) -> bool:
        return self.cpu in _FAST_AT_BFLOAT16 and self.has_bfloat16


@functools.cache
def host() -> Target:
    triple = llvm.get_process_triple()
    try:
        features = llvm.get_host_cpu_features()
    except RuntimeError:  # LLVM cannot tell on some systems, and the CPU's name then implies them
        features = llvm.FeatureMap()
    if not triple.startswith("x86_64"):
        lanes, registers, has_fma = 4, 32, True
    elif features.get("avx512f"):
        lanes, registers, has_fma = 16, 32, True
    else:
        lanes, registers, has_fma = 8 if features.get("avx") else 4, 16, bool(features.get("fma"))
    if _is_limited_to_avx2(triple, features):
        return Target(triple, "haswell", "", 8, 16, True)
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers, has_fma)


def _is_limited_to_avx2(triple: str, features: llvm.FeatureMap) -> bool:
    choice = os.environ.get("SINGE_ISA", "").strip().lower()
    if choice not in ("", "avx2"):
        raise ArgumentError(f"SINGE_ISA must be 'avx2' or unset, got {choice!r}.")
    if choice and not (triple.startswith("x86_64") and features.get("avx2")):
        raise ArgumentError("SINGE_ISA is 'avx2', which this CPU doesn't have.")
    return bool(choice)
