"""Elementwise ops and copies, over operands of any strides."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from llvmlite import ir

from singe.compiler.cpu.codegen import elements, elementwise
from singe.compiler.cpu.codegen.builder import Builder, Value, like
from singe.compiler.cpu.target import Target
from singe.compiler.eager import layout
from singe.compiler.eager.frame import KernelFunction
from singe.compiler.eager.launch import Kernel, Launch, Plan, address, allocate
from singe.compiler.eager.layout import Layout
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape

OPS = frozenset(
    {Op.CAST, Op.NEGATIVE, Op.ABS, Op.SQRT, Op.ADD, Op.SUBTRACT, Op.MULTIPLY, Op.DIVIDE}
    | {Op.MAXIMUM, Op.MINIMUM, Op.AND, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
    | {Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.WHERE}
)
"""These round as NumPy does."""
POLYNOMIALS = frozenset({Op.EXP, Op.TANH, Op.ERF})

_TASK_ELEMENTS = 2**15
_TILE_COLUMNS = 256  # across a transposed operand, each column is another cache line
_LEAST_EXPONENT = -86.0  # a little above where the polynomial gives 0


class Step(NamedTuple):
    op: Op
    args: tuple[int, ...]
    """Numbers of values: the inputs come first, and then the steps' results."""
    dtype: DType


def plan(
    target: Target, op: Op, inputs: Sequence[Layout], shape: Shape, dtype: DType
) -> Plan | None:
    if op in POLYNOMIALS and dtype is dtypes.float64:
        return None
    result = layout.dense(shape, dtype, _order_of_result(inputs, shape))
    launch = launch_for(target, op, result, inputs)

    def run(*arrays: Array) -> Array:
        array, place = allocate(result)
        launch(place, *map(address, arrays))
        return array

    return run


def plan_chain(
    target: Target,
    steps: tuple[Step, ...],
    outputs: tuple[int, ...],
    inputs: Sequence[Layout],
    shape: Shape,
) -> Callable[..., list[Array]]:
    """Several ops in one pass. The outputs are steps' results, and have one type."""
    dtype = steps[outputs[0] - len(inputs)].dtype
    result = layout.dense(shape, dtype, _order_of_result(inputs, shape))
    launch = _launch(target, steps, outputs, result, inputs)

    def run(*arrays: Array) -> list[Array]:
        results, places = zip(*[allocate(result) for _ in outputs], strict=True)
        launch(*places, *map(address, arrays))
        return list(results)

    return run


def launch_for(target: Target, op: Op, result: Layout, inputs: Sequence[Layout]) -> Launch:
    """Its operands are the result and then the inputs."""
    step = Step(op, tuple(range(len(inputs))), result.dtype)
    return _launch(target, (step,), (len(inputs),), result, inputs)


def _launch(
    target: Target,
    steps: tuple[Step, ...],
    outputs: tuple[int, ...],
    result: Layout,
    inputs: Sequence[Layout],
) -> Launch:
    rank, count = len(result.shape), len(outputs) + len(inputs)
    strides = [result.strides] * len(outputs) + [x.stretched(rank) for x in inputs]
    axes = layout.axes_of(result.shape, *strides)
    *outer, inner = layout.merged((axes[n] for n in layout.memory_order(result.strides)), count)
    if inner.strides[0] != result.dtype.itemsize:  # the kernel stores only adjacent elements
        outer, (inner,) = [*outer, inner], layout.merged((), count)
    columns = _TASK_ELEMENTS
    for n, x in enumerate(inputs, len(outputs)):
        along = [axis for axis in outer if abs(axis.strides[n]) == x.dtype.itemsize]
        if along and abs(inner.strides[n]) > x.dtype.itemsize:
            outer.remove(along[0])
            outer, columns = [*outer, along[0]], _TILE_COLUMNS
    run = layout.split([inner], columns, 2 * target.lanes)
    rows = layout.split(layout.merged(outer, count), _TASK_ELEMENTS // min(run.block, run.size))
    types = tuple(x.dtype for x in inputs)
    return Launch(Kernel(_generate, target, (steps, outputs, types)), [rows, run])


def _order_of_result(inputs: Sequence[Layout], shape: Shape) -> list[int] | None:
    """That of the first operand that isn't broadcast, so that a chain of ops never transposes."""
    for x in inputs:
        strides = x.stretched(len(shape))
        if all(step or size == 1 for size, step in zip(shape, strides, strict=True)):
            return layout.memory_order(strides)
    return None


def _generate(
    target: Target, steps: Sequence[Step], outputs: Sequence[int], input_types: Sequence[DType]
) -> ir.Module:
    f, first = (
        KernelFunction(target, operands=len(outputs) + len(input_types), spans=2),
        len(outputs),
    )
    rows, run = f.parts
    types = [*input_types, *(step.dtype for step in steps)]
    for _, offsets in f.walk(rows):
        places = list(map(f.moved, f.operands, offsets))
        inputs = list(zip(places[first:], input_types, run.inner_strides[first:], strict=True))
        for width in f.widest(f.minus(run.stop, run.start), (2 * target.lanes, 4, 1)):
            for start in f.loop(run.start, run.stop, width):
                # The last vector overlaps the one before it, and writes the same values again.
                position = f.least(start, f.add(run.stop, -width))
                values = [
                    elements.unpack(f, f.read(x, elements.in_memory(t), position, stride, width), t)
                    for x, t, stride in inputs
                ]
                for op, args, dtype in steps:
                    operands = [values[n] for n in args]
                    values.append(_compute(f, op, operands, types[args[-1]], dtype))
                for result, n in zip(places[:first], outputs, strict=True):
                    place = f.at(result, elements.in_memory(types[n]), position)
                    f.store(place, elements.pack(f, values[n], types[n]), width)
    return f.finish()


def _compute(b: Builder, op: Op, args: Sequence[Value], source: DType, dtype: DType) -> Value:
    if op is Op.CAST:
        return elements.convert(b, args[0], source, dtype)
    if op is Op.ADD and dtype is dtypes.bool_:
        op = Op.OR
    if op is not Op.EXP:
        return elementwise.emit(b, op, args, source)
    # The polynomial gives no denormals, but its square does.
    x = args[0]
    is_tiny = b.ir.fcmp_ordered("<", x, like(x, _LEAST_EXPONENT))
    y = elementwise.emit(b, op, [b.ir.select(is_tiny, b.ir.fmul(x, like(x, 0.5)), x)], source)
    return b.ir.fmul(y, b.ir.select(is_tiny, y, like(y, 1.0)))
