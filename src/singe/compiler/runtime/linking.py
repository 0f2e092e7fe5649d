"""From a description of code to its address: through the cache, or else through LLVM."""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llvmlite
import llvmlite.binding as llvm

from singe.compiler.runtime import cache
from singe.compiler.target import Target

if TYPE_CHECKING:
    from singe.compiler.kernels import Kernel

_library_numbers = itertools.count()


class Library:
    """Linked code, which stays in memory for as long as this object lives."""

    def __init__(self, code: bytes, symbols: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"singe{next(_library_numbers)}")
        self.addresses: list[int] = [self._tracker[symbol] for symbol in symbols]


_kernels: weakref.WeakValueDictionary[str, Library] = weakref.WeakValueDictionary()


def key_of(description: str, target: Target) -> str:
    cpu = target._replace(threads=1)  # what the threads decide is in the description
    return hashlib.sha256(f"{_compiler_version()} {cpu} {description}".encode()).hexdigest()


def recall(key: str) -> Library | None:
    """A kernel that is in memory or in the cache."""
    library = _kernels.get(key)
    if library is None and (code := cache.current().get(key)) is not None:
        library = _kernels[key] = Library(code, ["kernel"])
    return library


def kernel_libraries(kernels: Mapping[str, Kernel], target: Target) -> list[Library]:
    """By their keys. Those that are in no cache are compiled side by side."""
    from singe.compiler.runtime import emitting

    found = {key: library for key in kernels if (library := recall(key))}
    missing = [key for key in kernels if key not in found]
    modules = (kernel_module(kernels[key], target) for key in missing)
    for key, code in zip(missing, emitting.object_codes(modules, target), strict=True):
        cache.current().put(key, code)
        found[key] = _kernels[key] = Library(code, ["kernel"])
    return [found[key] for key in kernels]


def driver_library(target: Target) -> Library:
    def generate() -> Any:
        from singe.compiler.codegen import driver

        return driver.generate(target)

    return Library(cached_code("driver", target, generate), ["run", "work"])


def kernel_module(kernel: Kernel, target: Target) -> Any:
    # Imported here, since a warm cache needs no generator.
    from singe.compiler.codegen import lines, loops, packing, products
    from singe.compiler.kernels import LineKernel, LoopKernel, PackKernel

    if isinstance(kernel, LineKernel):
        return lines.generate(kernel, target)
    if isinstance(kernel, LoopKernel):
        return loops.generate(kernel, target)
    if isinstance(kernel, PackKernel):
        return packing.generate(kernel, target)
    return products.generate(kernel, target)


def cached_code(description: str, target: Target, generate: Callable[[], Any]) -> bytes:
    key = key_of(description, target)
    code = cache.current().get(key)
    if code is None:
        from singe.compiler.runtime import emitting

        (code,) = emitting.object_codes([generate()], target._replace(threads=1))
        cache.current().put(key, code)
    return code


@functools.cache
def _compiler_version() -> str:
    """Changes with LLVM and with any source file that can change a kernel."""
    digest = hashlib.sha256(f"{llvmlite.__version__} {llvm.llvm_version_info}".encode())
    package = Path(__file__).parents[2]
    for path in sorted([*package.glob("compiler/**/*.py"), *package.glob("core/*.py")]):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler()
