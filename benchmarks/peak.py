"""The machine's float32 multiply-add peak, from a loop that never leaves the registers."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import machine
import numpy as np
from llvmlite import ir

# Lanes in a vector, and enough independent chains to hide the latency of every multiply-add unit.
SHAPES = {"AVX-512": (16, 24), "AVX2": (8, 12), "AVX": (8, 12), "SSE": (4, 12), "NEON": (4, 24)}
ITERATIONS = 10_000_000
ATTEMPTS = 20


def kernel(lanes, chains):
    """`spin(vectors)` repeats v += v * rate on each chain's vector. The last one is the rate."""
    module, vector, index = ir.Module(), ir.VectorType(ir.FloatType(), lanes), ir.IntType(64)
    module.triple = llvm.get_process_triple()
    multiply_add = ir.Function(
        module, ir.FunctionType(vector, [vector] * 3), f"llvm.fmuladd.v{lanes}f32"
    )
    spin = ir.Function(module, ir.FunctionType(ir.VoidType(), [vector.as_pointer()]), "spin")
    entry, loop, end = (spin.append_basic_block() for _ in range(3))

    builder = ir.IRBuilder(entry)
    addresses = [builder.gep(spin.args[0], [index(n)]) for n in range(chains + 1)]
    *starts, rate = (builder.load(address, align=4) for address in addresses)
    builder.branch(loop)

    builder.position_at_end(loop)
    count, *values = (builder.phi(kind) for kind in (index, *[vector] * chains))
    counted = builder.add(count, index(1))
    results = [builder.call(multiply_add, [value, rate, value]) for value in values]
    carried = zip((count, *values), (index(0), *starts), (counted, *results), strict=True)
    for phi, first, following in carried:
        phi.add_incoming(first, entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", counted, index(ITERATIONS)), loop, end)

    builder.position_at_end(end)
    for result, address in zip(results, addresses[:chains], strict=True):
        builder.store(result, address, align=4)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


def compiled(module):
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    is_arm = machine.instruction_set() == "NEON"  # where LLVM may not list the features
    target = llvm.Target.from_triple(module.triple).create_target_machine(
        llvm.get_host_cpu_name(), "" if is_arm else llvm.get_host_cpu_features().flatten()
    )
    engine = llvm.create_mcjit_compiler(module, target)
    engine.finalize_object()
    return engine


@functools.cache
def flops_per_second(instruction_set):
    """The best of several short runs on all cores at once."""
    (lanes, chains), cores = SHAPES[instruction_set], machine.cores()
    engine = compiled(kernel(lanes, chains))
    spin = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(engine.get_function_address("spin"))
    vectors = np.full((cores, chains + 1, lanes), np.pi, np.float32)
    vectors[:, -1] = 1e-9  # lost in rounding, so nothing ever overflows

    def attempt(pool):
        start = time.perf_counter()
        list(pool.map(spin, [row.ctypes.data for row in vectors]))
        return time.perf_counter() - start

    with ThreadPoolExecutor(cores) as pool:
        seconds = min(attempt(pool) for _ in range(ATTEMPTS))
    return 2 * lanes * chains * ITERATIONS * cores / seconds
