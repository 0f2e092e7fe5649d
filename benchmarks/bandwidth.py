"""The rate at which all cores together read memory, from loops that only add up what they read."""

import ctypes
import functools
import time
from concurrent.futures import ThreadPoolExecutor

import llvmlite.binding as llvm
import machine
import numpy as np
import peak
from llvmlite import ir

BYTES = 2**29  # about as much as GPT-2's weights, and far more than a cache holds
LINE = 64
ATTEMPTS = 8  # a short run on a shared machine often falls well below the limit
STREAMS = (1, 3, 4, 6)
"""Some CPUs need several runs at a time to keep enough requests in flight."""


def kernel(streams):
    """`read(memory, lines)` adds up runs of that many cache lines, which follow each other."""
    module, line, index = ir.Module(), ir.VectorType(ir.IntType(32), LINE // 4), ir.IntType(64)
    module.triple = llvm.get_process_triple()
    read = ir.Function(module, ir.FunctionType(ir.VoidType(), [line.as_pointer(), index]), "read")
    (memory, lines), (entry, loop, end) = read.args, (read.append_basic_block() for _ in range(3))
    ir.IRBuilder(entry).branch(loop)

    builder = ir.IRBuilder(loop)
    count, total = builder.phi(index), builder.phi(line)
    places = (builder.add(count, builder.mul(lines, index(n))) for n in range(streams))
    values = [builder.load(builder.gep(memory, [place]), align=4) for place in places]
    counted, added = builder.add(count, index(1)), functools.reduce(builder.add, [*values, total])
    for phi, following in ((count, counted), (total, added)):
        phi.add_incoming(phi.type(None), entry)
        phi.add_incoming(following, loop)
    builder.cbranch(builder.icmp_signed("<", counted, lines), loop, end)

    builder.position_at_end(end)
    builder.store(added, memory, align=4)
    builder.ret_void()
    return llvm.parse_assembly(str(module))


class Reader:
    def __init__(self):
        self.engines = [peak.compiled(kernel(streams)) for streams in STREAMS]
        self.memory = np.ones((machine.cores(), BYTES // machine.cores() // 4), np.int32)

    def bytes_per_second(self):
        """The best of the loops."""
        with ThreadPoolExecutor(len(self.memory)) as pool:
            pairs = [*zip(self.engines, STREAMS, strict=True)] * ATTEMPTS
            return max(self._attempt(pool, *pair) for pair in pairs)

    def _attempt(self, pool, engine, streams):
        signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
        read = signature(engine.get_function_address("read"))
        lines = self.memory[0].nbytes // (LINE * streams)
        start = time.perf_counter()
        list(pool.map(lambda part: read(part.ctypes.data, lines), self.memory))
        return len(self.memory) * streams * lines * LINE / (time.perf_counter() - start)
