"""From a primitive and its operands to a plan, which is made once for each set of layouts."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from singe.compiler.cpu.runtime import thread_pool
from singe.compiler.cpu.target import Target, host
from singe.compiler.eager import (
    convolutions,
    layout,
    maps,
    pool,
    pooling,
    products,
    random_bits,
    reductions,
)
from singe.compiler.eager.launch import Plan
from singe.compiler.eager.layout import Layout
from singe.core import dtypes
from singe.core.backend import Array
from singe.core.dtypes import DType
from singe.core.ops import Op, Shape
from singe.graph.node import Node

_CONVOLUTIONS = {
    Op.CONV: convolutions.plan_forward,
    Op.CONV_INPUT_GRAD: convolutions.plan_input_gradient,
    Op.CONV_WEIGHT_GRAD: convolutions.plan_weight_gradient,
}


def run(
    target: Target | None, op: Op, inputs: Sequence[Array], shape: Shape, dtype: DType, attrs: Any
) -> Array | None:
    """The result of a primitive, or None if no kernel computes it."""
    operands = tuple([(x.shape, x.strides, x.dtype) for x in inputs])
    with thread_pool.current.lock:
        plan = _plan(target, op, operands, shape, dtype, attrs)
        return None if plan is None else plan(*inputs)


def chain(
    target: Target | None, inputs: Sequence[Node], nodes: Sequence[Node], outputs: Sequence[Node]
) -> Callable[..., list[Array]] | None:
    """One kernel for elementwise nodes of one shape, if it rounds each of them as NumPy does."""
    if len({x.dtype for x in outputs}) > 1 or any(x.op not in maps.OPS for x in nodes):
        return None
    numbers = {node: number for number, node in enumerate([*inputs, *nodes])}
    steps = tuple(maps.Step(Op(x.op), tuple(numbers[y] for y in x.inputs), x.dtype) for x in nodes)
    results, shape = tuple(numbers[x] for x in outputs), outputs[0].shape
    kinds = [(x.shape, x.dtype) for x in inputs]

    @functools.lru_cache(maxsize=16)
    def plan_for(*strides: Shape) -> Callable[..., list[Array]]:
        layouts = [Layout(n, step, t) for (n, t), step in zip(kinds, strides, strict=True)]
        return maps.plan_chain(target or host(), steps, results, layouts, shape)

    def run_chain(*arrays: Array) -> list[Array]:
        with thread_pool.current.lock:
            return plan_for(*[x.strides for x in arrays])(*arrays)

    return run_chain


def release_memory() -> None:
    with thread_pool.current.lock:
        pool.results.clear()


@functools.lru_cache(maxsize=4096)
def _plan(
    target: Target | None,
    op: Op,
    operands: Sequence[tuple[Shape, Shape, Any]],
    shape: Shape,
    dtype: DType,
    attrs: Any,
) -> Plan | None:
    if 0 in shape or any(0 in sizes or not stored.isnative for sizes, _, stored in operands):
        return None
    inputs = [Layout(sizes, steps, dtypes.from_numpy(stored)) for sizes, steps, stored in operands]
    target, result = target or host(), layout.dense(shape, dtype)
    if op in maps.OPS or op in maps.POLYNOMIALS:
        return maps.plan(target, op, inputs, shape, dtype)
    if op in reductions.OPS:
        return reductions.plan(target, op, inputs[0], shape)
    if op is Op.RANDOM_BITS:
        return random_bits.plan(target, shape)
    if op is Op.UNFOLD:
        return pooling.plan_unfold(target, inputs[0], result, attrs)
    if dtype not in (dtypes.float32, dtypes.float64):
        return None
    if op is Op.FOLD:
        return pooling.plan_fold(target, inputs[0], result, attrs)
    if op is Op.MATMUL:
        return products.plan_matmul(target, inputs[0], inputs[1], result)
    if op in _CONVOLUTIONS:
        return _CONVOLUTIONS[op](target, inputs[0], inputs[1], result, attrs)
    return None
