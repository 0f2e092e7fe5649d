"""Large ops outside `jit`. Each is a small graph, which goes through the same passes as any other.

Its kernels take their sizes and strides as parameters, so a new shape is planned but not compiled.
Operands are read where they lie, and a result is laid out to suit the op that is likely to follow.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.compiler import pipeline, program_image
from singe.compiler.cpu.runtime import block_pool, buffers, cores, thread_pool
from singe.compiler.cpu.target import Target, host
from singe.compiler.ir.strided import Strided, row_major
from singe.core import dtypes
from singe.core.backend import Array, Backend
from singe.core.dtypes import DType
from singe.core.ops import ELEMENTWISE, REDUCTIONS, Op, Shape
from singe.graph.node import Graph, Node, Source

_BYTE = np.dtype(np.uint8)
_CHANNELS_LAST = (Op.CONV, Op.CONV_INPUT_GRAD, Op.FOLD)


class SingleOp:
    """A graph that is planned for operands with these strides, in bytes."""

    def __init__(
        self, graph: Graph, strides: Sequence[Shape], target: Target | None, evaluator: Backend
    ) -> None:
        target = (target or host())._replace(
            threads=cores.thread_count(), any_size=True, keeps_denormals=True
        )
        steps = [
            tuple(stride // x.dtype.itemsize for stride in own)
            for x, own in zip(graph.inputs, strides, strict=True)
        ]
        layouts = {x: _layout(x.shape, own) for x, own in zip(graph.inputs, steps, strict=True)}
        starts = [layout.offset * x.dtype.itemsize for x, layout in layouts.items()]
        outputs, self._results = [], []
        for y in graph.outputs:
            order = _result_order(y, graph.inputs, steps)
            shape = tuple(y.shape[axis] for axis in order)
            outputs.append(Node(Op.PERMUTE, (y,), shape, y.dtype, tuple(order)))
            places = dict(zip(order, row_major(shape), strict=True))
            own = tuple(places[axis] * y.dtype.itemsize for axis in range(len(order)))
            self._results.append((y.shape, y.dtype.numpy, own))

        plan = pipeline.plan(Graph(graph.inputs, tuple(outputs)), target, evaluator, layouts)
        with thread_pool.compiling:
            image, libraries = program_image.build(plan, target)
        self._table = program_image.Table(image, libraries, starts)
        self._count = len(self._results)
        if image.arena:
            self._results.append(((image.arena,), _BYTE, (1,)))

    def __call__(self, *arrays: Array) -> list[Array]:
        results = [buffers.locked(block_pool.results.take, *result) for result in self._results]
        self._table.run_whole(list(map(np.asarray, arrays)), results)
        return results[: self._count]


def run(
    target: Target | None,
    evaluator: Backend,
    op: Op,
    inputs: Sequence[Array],
    shape: Shape,
    dtype: DType,
    attrs: Any,
) -> Array | None:
    """The result of a primitive, or None if a kernel cannot read these operands."""
    operands = tuple([(x.shape, x.strides, x.dtype) for x in inputs])
    planned = _planned(target, evaluator, op, operands, shape, dtype, attrs)
    return None if planned is None else planned(*inputs)[0]


def fused(target: Target | None, evaluator: Backend, graph: Graph) -> Callable[..., list[Array]]:
    """A function that runs a graph of elementwise ops, on operands of any strides."""

    @functools.lru_cache(maxsize=16)
    def planned(*strides: Shape) -> SingleOp:
        return SingleOp(graph, strides, target, evaluator)

    def run_fused(*arrays: Array) -> list[Array]:
        arrays = tuple([x if x.flags.aligned else x.copy() for x in arrays])
        return planned(*[x.strides for x in arrays])(*arrays)

    return run_fused


def release_memory() -> None:
    buffers.locked(block_pool.results.clear)


@functools.lru_cache(maxsize=4096)
def _planned(
    target: Target | None,
    evaluator: Backend,
    op: Op,
    operands: Sequence[tuple[Shape, Shape, np.dtype[Any]]],
    shape: Shape,
    dtype: DType,
    attrs: Any,
) -> SingleOp | None:
    for sizes, strides, stored in operands:
        if (
            0 in (*sizes, *shape)
            or not stored.isnative
            or any(n % stored.itemsize for n in strides)
        ):
            return None
    inputs = tuple(Node(Source.INPUT, (), n, dtypes.from_numpy(kind)) for n, _, kind in operands)
    graph = Graph(inputs, (Node(op, inputs, shape, dtype, attrs),))
    return SingleOp(graph, [strides for _, strides, _ in operands], target, evaluator)


def _layout(shape: Shape, steps: Shape) -> Strided:
    """With the offset of the first element from the lowest one."""
    offset = -sum(min(0, step * (size - 1)) for size, step in zip(shape, steps, strict=True))
    return Strided.of(shape, steps, offset)


def _result_order(result: Node, inputs: Sequence[Node], steps: Sequence[Shape]) -> list[int]:
    """The result's axes, from the outermost in memory to the innermost."""
    rank = len(result.shape)
    if result.op in _CHANNELS_LAST:
        return [0, *range(2, rank), 1]
    if result.op is Op.UNFOLD:  # the kernel's axes first, so that a pool reduces long runs
        return [*range(len(steps[0]), rank), *_memory_order(steps[0])]
    if result.op in REDUCTIONS:
        return _memory_order(steps[0])
    if result.op in ELEMENTWISE:  # as the first whole operand, so that a chain never transposes
        for x, own in zip(inputs, steps, strict=True):
            pairs = zip(x.shape, own, strict=True)
            if x.shape == result.shape and all(step or size == 1 for size, step in pairs):
                return _memory_order(own)
    return list(range(rank))


def _memory_order(steps: Shape) -> list[int]:
    return sorted(range(len(steps)), key=lambda axis: -abs(steps[axis]))
