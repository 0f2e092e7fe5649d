"""From a description of code to its address: through the cache, or else through LLVM."""

from __future__ import annotations

import functools
import hashlib
import itertools
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm

from singe.compiler.kernels import Kernel, LineKernel, LoopKernel
from singe.compiler.runtime import cache
from singe.compiler.target import Target

_library_numbers = itertools.count()


class Library:
    """Linked code, which stays in memory for as long as this object lives."""

    def __init__(self, code: bytes, symbols: Sequence[str]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(code).add_current_process()
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"singe{next(_library_numbers)}")
        self.addresses: list[int] = [self._tracker[symbol] for symbol in symbols]


_kernels: weakref.WeakValueDictionary[tuple[Kernel, Target], Library] = (
    weakref.WeakValueDictionary()
)


def kernel_library(kernel: Kernel, target: Target) -> Library:
    library = _kernels.get((kernel, target))
    if library is None:
        code = _cached(repr(kernel), target, lambda: kernel_module(kernel, target))
        library = _kernels[kernel, target] = Library(code, ["kernel"])
    return library


def driver_library(target: Target) -> Library:
    from singe.compiler.codegen import driver

    return Library(_cached("driver", target, lambda: driver.generate(target)), ["run", "work"])


def kernel_module(kernel: Kernel, target: Target) -> Any:
    # Imported here, since a warm cache needs no generator.
    from singe.compiler.codegen import lines, loops, products

    if isinstance(kernel, LineKernel):
        return lines.generate(kernel, target)
    if isinstance(kernel, LoopKernel):
        return loops.generate(kernel, target)
    return products.generate(kernel, target)


def optimized(module: Any, target: Target) -> Any:
    """The vectors are explicit already, so a few cheap passes do as well as -O2."""
    machine = target_machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), llvm.create_context())
    parsed.verify()
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(parsed, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2)))
    return parsed


@functools.cache
def target_machine(target: Target) -> Any:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small", jit=True
    )


def _cached(description: str, target: Target, generate: Callable[[], Any]) -> bytes:
    key = hashlib.sha256(f"{_compiler_version()} {target} {description}".encode()).hexdigest()
    store = cache.current()
    code = store.get(key)
    if code is None:
        code = target_machine(target).emit_object(optimized(generate(), target))
        store.put(key, code)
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
