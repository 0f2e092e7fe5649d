"""What every kernel function has: its operands, and the block of the loops that its task covers."""

from __future__ import annotations

from llvmlite import ir

from singe.compiler.cpu.codegen.builder import Builder
from singe.compiler.cpu.codegen.scalars import I8, I64, POINTER, VOID, Index, Value, index
from singe.compiler.cpu.kernels import SCRATCH, Kernel
from singe.compiler.cpu.target import Target
from singe.compiler.cpu.tasks import ceil_div
from singe.compiler.ir.strided import row_major

NAME = "kernel"
PARAMETERS = (POINTER, POINTER, I64, POINTER)
"""The slots' addresses, the call's words, the task, and scratch.

The words are a (slot, byte offset) pair for each operand. The kernel's run-time parameters lie just
before them, going backwards.
"""


class KernelFunction:
    def __init__(self, kernel: Kernel, target: Target) -> None:
        self.module = ir.Module()
        self.b = b = Builder(self.module, NAME, VOID, PARAMETERS, target)
        _, _, task, scratch = b.function.args
        self._pointers: dict[int, Value] = {SCRATCH: scratch}
        self._kernel = kernel
        b.load_parameter = lambda number: self._word(-1 - number)
        changes_mode = target.keeps_denormals and not target.is_wasm  # which never flushes
        self._drivers_mode = b.float_mode() if changes_mode else None
        if self._drivers_mode is not None:
            b.set_float_mode(self._drivers_mode, flush=False)
        self.task: Value = task
        self.block_numbers = self.blocks_of(task)
        self.ranges: list[tuple[Index, Index]] = []
        for size, block, number in zip(
            kernel.sizes, kernel.blocks, self.block_numbers, strict=True
        ):
            start = b.times(number, block)
            stop = b.add(start, block)
            self.ranges.append((start, b.least(stop, size) if size % block else stop))

    def blocks_of(self, task: Value) -> list[Index]:
        """The number of a task's block along each dimension."""
        b, counts = self.b, list(map(ceil_div, self._kernel.sizes, self._kernel.blocks))
        return [
            0 if count == 1 else b.ir.urem(b.ir.udiv(task, b.value(place)), b.value(count))
            for count, place in zip(counts, row_major(counts), strict=True)
        ]

    def pointer(self, operand: int) -> Value:
        if operand not in self._pointers:
            entry, slots = self.b.entry, self.b.function.args[0]
            slot, offset = self._word(2 * operand), self._word(2 * operand + 1)
            base = entry.load(entry.gep(slots, [slot], source_etype=I64), typ=POINTER)
            self._pointers[operand] = entry.gep(base, [offset], source_etype=I8)
        return self._pointers[operand]

    def bind(self, operand: int, pointer: Value) -> None:
        """Give memory of the kernel's own an operand number, which is below `SCRATCH`."""
        self._pointers[operand] = pointer

    def _word(self, number: int) -> Value:
        entry, words = self.b.entry, self.b.function.args[1]
        return entry.load(entry.gep(words, [index(number)], source_etype=I64), typ=I64)

    def leave(self) -> None:
        if self._drivers_mode is not None:
            self.b.set_float_mode(self._drivers_mode)
        self.b.ir.ret_void()

    def finish(self) -> ir.Module:
        self.leave()
        return self.module
