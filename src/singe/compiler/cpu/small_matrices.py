"""Which host calls get a kernel: those on matrices so small that returning to Python costs more."""

from __future__ import annotations

import math

from singe.compiler.cpu.kernels import KernelCall, MatrixKernel, Operand
from singe.compiler.cpu.plan import HostStep
from singe.graph.node import HostCall
from singe.graph.sizes import is_static

LARGEST_ORDER = 64
_COLUMNS_IN_A_TASK = 64  # each task factors its matrix again
_WORK_IN_A_TASK = 2**16  # multiply-adds


def has_kernel(call: HostCall) -> bool:
    if call.native is None or not all(map(math.prod, call.operands)):
        return False
    order = call.operands[0][-1]
    return is_static(order) and order <= LARGEST_ORDER


def kernel_call(step: HostStep) -> KernelCall | None:
    op, shapes = step.call.native, step.call.operands
    if op is None or not has_kernel(step.call):
        return None
    *batch, _, order = shapes[0]
    sizes = math.prod(batch), shapes[1][-1] if op.solves else 1
    columns = _at_most(sizes[1], _COLUMNS_IN_A_TASK)
    matrices = _at_most(sizes[0], max(1, _WORK_IN_A_TASK // (order**2 * (order + columns) + 64)))
    kernel = MatrixKernel(op, step.operands[0].dtype, order, sizes, (matrices, columns))
    return KernelCall(kernel, tuple(Operand(x, 0) for x in (*step.operands, *step.results)))


def _at_most(size: int, most: int) -> int:
    return min(size, most) if is_static(size) else most
