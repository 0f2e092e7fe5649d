"""Leaving the padding of a transposed convolution out of its sums.

The padding holds `MARGIN`, a zero, so it adds nothing unless a weight is infinite or NaN. A
register tile therefore multiplies it like data, and only sums that come out as NaN are done again.
"""

from __future__ import annotations

from collections.abc import Sequence

from singe.compiler.cpu.codegen import elements
from singe.compiler.cpu.codegen.builder import Builder, itemsize, like, splat_constant
from singe.compiler.cpu.codegen.frame import KernelFunction
from singe.compiler.cpu.codegen.plain_sums import plain_sum
from singe.compiler.cpu.codegen.scalars import I1, I32, I64, Index, Value, Variable
from singe.compiler.cpu.kernels import ProductKernel
from singe.compiler.ir.lowered_ops import MARGIN


def multiply(b: Builder, left: Value, right: Value) -> Value:
    """left * right, or 0 where `left` is padding."""
    return unless_padding(b, left, b.ir.fmul(left, right))


def unless_padding(b: Builder, left: Value, value: Value) -> Value:
    """The value, or 0 where `left` is padding."""
    bits = I32 if itemsize(left.type.element) == 4 else I64
    is_padding = b.ir.icmp_unsigned(
        "==", *(b.reinterpret(x, bits) for x in (left, like(left, MARGIN)))
    )
    return b.ir.select(is_padding, like(left, 0.0), value)


def recompute_nans(
    kernel: ProductKernel,
    frame: KernelFunction,
    position: Sequence[Index],
    rows: Index,
    sums: Value,
) -> None:
    """Correct the finished sums of a strip whose first row is at `position`."""
    b, element = frame.b, elements.in_memory(kernel.dtype)
    axis, (first, last) = kernel.tiling.row_axis, frame.ranges[-1]

    def place_of(row: Index, column: Index) -> Value:
        offset = b.add(b.times(row, kernel.block_columns), b.minus(column, first))
        return b.at(sums, element, offset)

    lanes = kernel.tiling.lanes
    found = Variable(b, splat_constant(I1, lanes, 0))
    for row in b.loop(0, rows):
        for column, count in b.chunks(first, last, lanes, kernel.sizes[-1]):
            totals = b.load(place_of(row, column), element, count, lanes)
            found.set(b.ir.or_(found.get(), _is_nan(b, totals)))
    with b.ir.if_then(b.any_lane(found.get()), likely=False):
        for row, column in b.nest([(0, rows), (first, last)]):
            place = place_of(row, column)
            with b.ir.if_then(b.lane(_is_nan(b, b.load(place, element, 1, 1)), 0)):
                here = [b.add(n, row) if k == axis else n for k, n in enumerate(position)]
                b.store(place, plain_sum(kernel, frame, [*here, column], multiply), 1)


def _is_nan(b: Builder, value: Value) -> Value:
    return b.ir.fcmp_unordered("uno", value, value)
