"""Lowering attention's two composite ops to nodes that never hold all the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence

from singe.compiler.ir.lowered_ops import Attention, Low, Reduction
from singe.compiler.ir.strided import Strided, row_major
from singe.compiler.lowering.simplify import FlatBuilder
from singe.core.ops import Op, Shape
from singe.graph.attention import Arguments, is_attention
from singe.graph.node import Node
from singe.graph.sizes import is_static, typical

_FEWEST_QUERIES = 6  # with less than a register tile, packing the keys costs more than using them
# Below these, storing the weights is faster than computing them again for the gradients.
_FEWEST_KEYS = 257
_FEWEST_MASKED_KEYS = 128
_TASKS = 16
_KEYS_PER_PART = 256


def has_kernel(call: Node) -> bool:
    if not is_attention(call):
        return False
    (query, key, value, *_), terms = Arguments.of(call, call.inputs)
    if not all(x.size for x in call.inputs) or not is_static(key.shape[-1], value.shape[-1]):
        return False
    keys, fewest = key.shape[-2], _FEWEST_KEYS if terms.visible is None else _FEWEST_MASKED_KEYS
    return typical(query.shape[-2]) >= _FEWEST_QUERIES and (not is_static(keys) or keys >= fewest)


def lower(graph: FlatBuilder, call: Node, operands: Sequence[Node]) -> list[Node]:
    """A node for each of the call's results."""
    shaped, flat = Arguments.of(call, call.inputs), Arguments.of(call, operands)
    (queries, width), _, (keys, out) = (x.shape[-2:] for x in shaped.matrices[:3])
    is_gradient = len(shaped.matrices) > 3
    batch = (shaped.matrices[3] if is_gradient else call).shape[:-2]

    inputs = [
        graph.mapped(x, _repeats(own.shape, (*batch, *own.shape[-2:])))
        for x, own in zip(flat.matrices, shaped.matrices, strict=True)
    ]
    scores, names = (*batch, queries, keys), []
    for name, x, own in zip(flat.terms._fields, flat.terms, shaped.terms, strict=True):
        if isinstance(x, Node):
            inputs.append(graph.mapped(x, _repeats(own.shape, scores)))
        elif x is not None:
            inputs.append(graph.full(x, math.prod(scores), call.dtype))
        names += [] if x is None else [name]

    parts = _parts(batch, keys) if is_gradient else 0
    rounding = next(x.attrs for x in call.attrs.body.nodes() if x.op is Op.MATMUL)
    attrs = Attention(batch, queries, keys, width, out, tuple(names), parts, rounding)
    whole, results = graph.node(Low.ATTENTION, inputs, 1, call.dtype, attrs), []
    for n, (y, sizes) in enumerate(zip(call.attrs.body.outputs, attrs.results, strict=True)):
        result = graph.node(Low.OUTPUT, (whole,), math.prod(sizes), y.dtype, n)
        if result.size != y.size:
            kept = Reduction(Op.ADD, _repeats((1, *y.shape), sizes))
            result = graph.node(Low.REDUCE, (result,), y.size, y.dtype, kept)
        results.append(result)
    return results


def _repeats(own: Shape, whole: Shape) -> Strided:
    """Each entry along an axis serves a run of `whole`: all of it if it is broadcast."""
    sizes, strides = [], []
    for size, full, stride in zip(own, whole, row_major(own), strict=True):
        sizes += [size, 1 if size == full else full // size]
        strides += [stride, 0]
    return Strided.of(sizes, strides)


def _parts(batch: Shape, keys: int) -> int:
    """How many tasks share an item's keys. Each has its own sum for the queries' gradient."""
    most = typical(keys) // _KEYS_PER_PART if is_static(keys) else _TASKS // 4
    return max(1, min(most, _TASKS // typical(math.prod(batch))))
