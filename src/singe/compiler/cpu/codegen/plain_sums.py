"""One result of a contraction, term by term, for the few that a faster way leaves in doubt."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import Builder, splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.scalars import Index, Value, Variable
from singe.compiler.cpu.kernels import ProductKernel
from singe.core import dtypes


def plain_sum(
    kernel: ProductKernel,
    frame: KernelFunction,
    position: Sequence[Index],
    multiply: Callable[[Builder, Value, Value], Value] | None = None,
) -> Value:
    b, element = frame.b, elements.in_memory(kernel.dtype)
    lefts = (*kernel.left, *(dim.left for dim in kernel.summed))
    rights = (*kernel.right, *(dim.right for dim in kernel.summed))
    total, done = Variable(b, splat_constant(element, 1, 0.0)), b.function.append_basic_block()
    for term in b.nest([(0, dim.size) for dim in kernel.summed]):
        left, right = (
            b.load(b.at(frame.pointer(n), element, b.dot([*position, *term], steps)), element, 1, 1)
            for n, steps in enumerate((lefts, rights))
        )
        if kernel.tiling.bfloat16:
            left, right = (elements.rounded(b, x, dtypes.bfloat16) for x in (left, right))
        product = multiply(b, left, right) if multiply else b.ir.fmul(left, right)
        total.set(b.ir.fadd(total.get(), product))
        # Stopping at a true NaN keeps a step quick when a whole operand is NaN.
        with b.ir.if_then(b.lane(b.ir.fcmp_unordered("uno", total.get(), total.get()), 0)):
            b.ir.branch(done)
    b.ir.branch(done)
    b.ir.position_at_end(done)
    return total.get()
