"""From LLVM modules to object code, on several threads."""

from __future__ import annotations

import collections
import contextlib
import ctypes
import functools
import gc
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from singe.compiler.cpu.codegen import frame
from singe.compiler.cpu.target import Target
from singe.graph.node import gc_paused

_MOST_HELPERS = 3  # the calling thread prepares modules no faster than these finish them


def object_codes(generators: Iterable[Callable[[], Any]], target: Target) -> list[bytes]:
    """The calling thread generates and optimises, while others select instructions."""
    waiting = collections.deque[tuple[int, Any]]()
    codes: dict[int, bytes] = {}

    def drain() -> None:
        machine = _new_machine(target)
        with contextlib.suppress(IndexError):
            while True:
                number, module = waiting.popleft()
                codes[number] = _emit_without_lock(machine, module)

    helpers, jobs = min(target.threads - 1, _MOST_HELPERS), list[Future[None]]()
    with ThreadPoolExecutor(helpers or 1, "singe-llvm") as pool, gc_paused():
        for number, generate in enumerate(generators):
            waiting.append((number, optimized(generate(), target)))
            gc.collect(0)  # frees the module's cycles without walking the whole heap
            jobs = [job for job in jobs if not job.done() or job.exception()]
            # A RuntimeError means that Python is exiting, or that there can be no more threads.
            with contextlib.suppress(RuntimeError):
                if len(jobs) < helpers:
                    jobs.append(pool.submit(drain))
        if waiting:
            drain()
    for job in jobs:
        job.result()
    return [codes[number] for number in range(len(codes))]


def merged_object_code(main: Any, parts: Mapping[str, Any], entry: str, target: Target) -> bytes:
    """One object file, whose only visible symbol is `entry`.

    Each of the `parts` defines a kernel, which `main` calls by that part's name.
    """
    context = llvm.create_context()
    whole = optimized(main, target, context)
    for name, module in parts.items():
        part = optimized(module, target, context)
        part.get_function(frame.NAME).name = name
        whole.link_in(part)
    for function in whole.functions:
        if not function.is_declaration and function.name != entry:
            function.linkage = llvm.Linkage.internal
    return _emit_without_lock(_new_machine(target), whole)


def optimized(module: Any, target: Target, context: Any = None) -> Any:
    """The vectors are explicit already, so a few cheap passes do as well as -O2."""
    machine = target_machine(target)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    parsed = llvm.parse_assembly(str(module), context or llvm.create_context())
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
    return _new_machine(target)


def _new_machine(target: Target) -> Any:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        target.cpu, target.features, opt=2, reloc="pic", codemodel="small"
    )


def _emit_without_lock(machine: Any, module: Any) -> bytes:
    """llvmlite lets one thread into LLVM at a time. LLVM itself asks only that threads share no
    context and no target machine, and each module here has a context of its own.
    """
    with ffi.OutputString() as error:
        buffer = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn(machine, module, 1, error)
        if not buffer:
            raise RuntimeError(str(error))
    try:
        size = ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(ffi.lib.LLVMPY_GetBufferStart(buffer), size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)
