"""Running a graph of elementwise ops on NumPy arrays, without a tensor for each op."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from singe.backends.numpy.backend import FUNCTIONS, NumpyBackend, quiet_context
from singe.core.backend import Array
from singe.core.ops import ELEMENTWISE, Op
from singe.graph.node import Graph, Node, Source, ancestors
from singe.graph.rewrite import transform

Chain = Callable[..., list[Array]]

_OPS = frozenset({*ELEMENTWISE, Op.FULL, Source.INPUT}) - {Op.ERF}  # erf has a kernel much sooner


def is_chain(graph: Graph) -> bool:
    """Whether every op is elementwise, of no half type, and a scalar or shaped as the outputs."""
    shape = graph.outputs[0].shape
    return (
        not graph.checks
        and all(x.shape == shape and x.inputs for x in graph.outputs)
        and all(
            x.op in _OPS and x.shape in (shape, ()) and not x.dtype.is_half for x in graph.nodes()
        )
    )


def in_numpy(inputs: Sequence[Node], outputs: Sequence[Node]) -> Chain:
    nodes = ancestors(outputs)
    fixed, computed = [x for x in nodes if x.op is Op.FULL], [x for x in nodes if x.inputs]
    numbers = {node: number for number, node in enumerate([*inputs, *fixed, *computed])}
    constants = [_function_of(node)() for node in fixed]
    steps = [(_function_of(node), [numbers[x] for x in node.inputs]) for node in computed]
    results = [numbers[node] for node in outputs]

    def run(*arrays: Array) -> list[Array]:
        values = [*arrays, *constants]
        for function, args in steps:
            values.append(function(*map(values.__getitem__, args)))
        return [np.asarray(values[number]) for number in results]

    return lambda *arrays: quiet_context().run(run, *arrays)


def in_kernel(graph: Graph, build: Callable[[Graph], Chain]) -> Chain:
    """NumPy computes the scalars, and `build` gets the rest, which has those among its inputs.

    So a setting such as Adam's `eps` is no part of the kernel, and a new value compiles nothing.
    """
    whole = dict.fromkeys(x for x in graph.nodes() if x.shape and x.inputs)
    # In the order of the inputs, since the results are laid out like the first.
    read = {x for node in whole for x in node.inputs if x not in whole}
    operands = sorted(read, key=lambda node: node.serial)
    inputs = {x: Node(Source.INPUT, (), x.shape, x.dtype) for x in operands}
    rest = transform(graph, lambda node, new: inputs.get(node) or node.with_inputs(new))
    kernel = build(Graph(tuple(inputs.values()), rest.outputs))
    prepare = in_numpy(graph.inputs, operands)
    return lambda *arrays: kernel(*prepare(*arrays))


def _function_of(node: Node) -> Callable[..., Any]:
    op = Op(node.op)
    if op in FUNCTIONS:
        return FUNCTIONS[op]
    run = functools.partial(NumpyBackend().run, op)
    shape, dtype, attrs = node.shape, node.dtype, node.attrs
    return lambda *values: run(list(map(np.asarray, values)), shape, dtype, attrs)
