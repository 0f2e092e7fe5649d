"""The CPU that code is generated for."""

from __future__ import annotations

import functools
from typing import NamedTuple

import llvmlite.binding as llvm


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str
    lanes: int
    """float32 elements in a vector register."""
    registers: int
    has_fma: bool

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")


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
    return Target(triple, llvm.get_host_cpu_name(), features.flatten(), lanes, registers, has_fma)
