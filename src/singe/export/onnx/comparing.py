"""Whether two traces are the same computation, at the sizes for which the second was made."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Hashable
from typing import Any

from singe.core.ops import Op
from singe.export.onnx.folding import folded
from singe.export.onnx.ops import ShapedBuilder
from singe.export.onnx.recording import Recording
from singe.export.onnx.simplifying import SIMPLIFICATIONS
from singe.graph.control_flow import all_nodes, bodies_of, is_control
from singe.graph.node import Graph, Nested, Node, Source
from singe.graph.rewrite import resized
from singe.graph.sizes import Point, Size, value_at


def agree(
    general: Recording, special: Recording, resolved: Callable[[Size], Size], point: Point
) -> bool:
    """`resolved` applies what is known about the sizes there, and `point` is one such place."""
    numbers: dict[Hashable, int] = {}

    def outputs(graph: Graph) -> tuple[int, ...]:
        # At one size the same computation may be spelled with other reshapes, or with constants.
        return _numbered(_plain(folded(_plain(resized(graph, resolved)))), numbers)

    sizes = {size for node in all_nodes(general.graph) for size in node.shape}
    try:
        is_defined = general.names == special.names and all(value_at(point, n) >= 0 for n in sizes)
        return is_defined and outputs(general.graph) == outputs(special.graph)
    except (ZeroDivisionError, IndexError, ValueError):  # the general graph has no value here
        return False


def _plain(graph: Graph) -> Graph:
    return ShapedBuilder(SIMPLIFICATIONS).rewrite(graph)


def _numbered(graph: Graph, numbers: dict[Hashable, int]) -> tuple[int, ...]:
    """A number for each output. Two are equal if the same ops compute them from like inputs."""

    def settings(node: Node) -> Any:
        if node.op is Source.INPUT:
            return graph.inputs.index(node)
        if node.op is Source.CONSTANT:
            return hashlib.sha256(node.attrs.values.tobytes()).digest()
        if is_control(node):
            bodies = (_numbered(body, numbers) for body in bodies_of(node))
            return (*bodies, *(node.attrs[1:] if node.op is Nested.LOOP else ()))
        return repr(node.attrs) if node.op is Op.FULL else node.attrs  # -0.0 == 0.0

    own: dict[Node, int] = {}
    for node in graph.nodes():
        key = node.op, node.shape, node.dtype, settings(node), *(own[x] for x in node.inputs)
        own[node] = numbers.setdefault(key, len(numbers))
    return tuple(own[y] for y in graph.outputs)
