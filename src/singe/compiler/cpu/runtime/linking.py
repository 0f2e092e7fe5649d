"""From a description of code to its address: through the cache, or else through LLVM."""

from __future__ import annotations

import functools
import hashlib
import struct
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llvmlite
import llvmlite.binding as llvm

from singe.compiler.cpu.runtime import c_library, cache, linker
from singe.compiler.cpu.runtime.code_memory import CodeMemory
from singe.compiler.cpu.target import Target
from singe.core.callsite import PACKAGE

if TYPE_CHECKING:
    from singe.compiler.cpu.kernels import Kernel


class Library:
    """Loaded code, which stays in memory for as long as this object lives."""

    def __init__(self, image: linker.Image) -> None:
        code = bytearray(image.code)
        for name, offset in image.imports.items():
            struct.pack_into("<Q", code, offset, c_library.address(name))
        self._memory = memory = CodeMemory(code)
        self.addresses = {name: memory.address + offset for name, offset in image.exports.items()}


_kernels: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


def key_of(description: str, target: Target) -> str:
    cpu = target._replace(threads=1)  # the description has the effect of the thread count
    return hashlib.sha256(f"{_compiler_version()} {cpu} {description}".encode()).hexdigest()


def load(key: str) -> Library | None:
    """A kernel that is in memory or in the cache."""
    found = _kernels.get(key)
    if found is None and (stored := cache.current().get(key)) is not None:
        found = _kernels[key] = Library(linker.Image.from_bytes(stored))
    return found


def kernel_libraries(kernels: Mapping[str, Kernel], target: Target) -> list[Library]:
    """Load kernels by their keys. Those that are in no cache are compiled in parallel."""
    found = {key: loaded for key in kernels if (loaded := load(key))}
    if missing := [key for key in kernels if key not in found]:
        from singe.compiler.cpu.runtime import emitting

        generators = (functools.partial(kernel_module, kernels[key], target) for key in missing)
        codes = emitting.object_codes(generators, target)
        for key, code in zip(missing, codes, strict=True):
            found[key] = _link(key, code)
    return [found[key] for key in kernels]


def driver_library(target: Target) -> Library:
    key = key_of(f"driver {object.__basicsize__}", target)
    if found := load(key):
        return found
    from singe.compiler.cpu.codegen import driver
    from singe.compiler.cpu.runtime import emitting

    (code,) = emitting.object_codes([lambda: driver.generate(target)], target._replace(threads=1))
    return _link(key, code)


def kernel_module(kernel: Kernel, target: Target) -> Any:
    # Imported here, since a warm cache needs no generator.
    from singe.compiler.cpu.codegen import loops, matmul, matrices, packing, scans, winograd
    from singe.compiler.cpu.codegen.attention import backward, forward
    from singe.compiler.cpu.kernels import (
        AttentionKernel,
        FilterKernel,
        LoopKernel,
        MatrixKernel,
        PackKernel,
        ScanKernel,
        WinogradGradientKernel,
        WinogradKernel,
    )

    if isinstance(kernel, AttentionKernel):
        return (backward if kernel.attention.parts else forward).generate(kernel, target)
    if isinstance(kernel, ScanKernel):
        return scans.generate(kernel, target)
    if isinstance(kernel, MatrixKernel):
        return matrices.generate(kernel, target)
    if isinstance(kernel, LoopKernel):
        return loops.generate(kernel, target)
    if isinstance(kernel, PackKernel):
        return packing.generate(kernel, target)
    if isinstance(kernel, WinogradKernel | WinogradGradientKernel | FilterKernel):
        return winograd.generate(kernel, target)
    return matmul.generate(kernel, target)


def _link(key: str, object_code: bytes) -> Library:
    image = linker.link(object_code)
    cache.current().put(key, image.to_bytes())
    loaded = _kernels[key] = Library(image)
    return loaded


@functools.cache
def _compiler_version() -> str:
    """Changes with LLVM and with any source file that can change a kernel."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    for folder in ("compiler", "graph", "core"):
        for path in sorted(Path(PACKAGE, folder).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
