"""Constant folding, wherever it doesn't make the file larger."""

from __future__ import annotations

import collections
from typing import Any

from singe.core.backend import Array
from singe.core.ops import Op
from singe.export.onnx.simplifying import evaluate
from singe.graph.node import Constant, Graph, Node, Source, ancestors
from singe.graph.rewrite import transform
from singe.graph.sizes import is_static, product

_SMALL_BYTES = 2**16


def folded(graph: Graph) -> Graph:
    nodes = graph.nodes()
    computable: set[Node] = set()
    for node in nodes:
        if _is_plain(node) and computable.issuperset(node.inputs):
            computable.add(node)
    used = [*graph.outputs, *(x for node in nodes if node not in computable for x in node.inputs)]
    sources = {
        node: [x for x in ancestors([node]) if x.op is Source.CONSTANT]
        for node in dict.fromkeys(used)
        if node in computable
    }
    readers = collections.Counter(x for stored in sources.values() for x in stored)

    def fold(node: Node, inputs: list[Node]) -> Node:
        if node in sources and node.op not in (Source.CONSTANT, Op.FULL):
            paths = [x.attrs.name for x in sources[node] if x.attrs.name]
            is_shared = any(readers[x] > 1 and x.attrs.name for x in sources[node])
            freed = sum(_bytes(x) for x in sources[node] if readers[x] == 1)
            if not is_shared and _bytes(node) <= (freed if paths else freed + _SMALL_BYTES):
                stored = Constant(_values(node), f"{paths[0]}.{_suffix(node)}" if paths else "")
                return Node(Source.CONSTANT, (), node.shape, node.dtype, stored, node.origin)
        return node.with_inputs(inputs)

    return transform(graph, fold)


def _is_plain(node: Node) -> bool:
    """Whether the reference backend can compute it."""
    if node.op in (Op.CONV, Op.CONV_INPUT_GRAD) and len(node.inputs) > 2:
        return False
    numbers = (*node.attrs[0], *node.attrs[1]) if node.op in (Op.SLICE, Op.PLACE) else [node.attrs]
    return (isinstance(node.op, Op) or node.op is Source.CONSTANT) and is_static(
        *node.shape, *numbers
    )


def _bytes(node: Node) -> Any:
    return product(node.shape) * node.dtype.itemsize


def _suffix(node: Node) -> str:
    is_transposed = node.op is Op.PERMUTE and node.attrs == (1, 0)
    return "T" if is_transposed and node.inputs[0].op is Source.CONSTANT else node.op


def _values(root: Node) -> Array:
    values: dict[Node, Array] = {}
    for node in ancestors([root]):
        if node.op is Source.CONSTANT:
            values[node] = node.attrs.values
        else:
            values[node] = evaluate(node, [values[x] for x in node.inputs])
    return values[root]
