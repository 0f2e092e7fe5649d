"""A traced function as two programs, since PyTorch asks for the gradients at some later time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from singe.core.ops import ELEMENTWISE, Op
from singe.graph import building
from singe.graph.control_flow import copied, input_like
from singe.graph.node import Nested, Node, ancestors
from singe.graph.residuals import Residuals
from singe.graph.tracing import Trace
from singe.tensor import dispatch
from singe.tensor.autodiff import engine
from singe.tensor.base import Tensor
from singe.transforms.jit.program import Program


class Partition(NamedTuple):
    forward: Program
    """From the inputs to the outputs, and then the residuals."""
    backward: Program | None
    """From the inputs that it `reads`, the residuals and the tracked outputs' gradients."""
    reads: list[int]
    reached: list[int]
    """The inputs whose gradients the backward program gives."""


def partitioned(trace: Trace, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Partition:
    arguments, results = [x._data for x in inputs], [y._data for y in outputs]
    roots = [y._node for y in outputs if y._node]
    if not roots:
        return Partition(Program(trace, arguments, results, repeats=True), None, [], [])
    upstream = [trace.input(root.shape, root.dtype) for root in roots]
    checks = trace.take_checks()
    with trace.recording():
        seeds = [(root, dispatch.traced(trace, x)) for root, x in zip(roots, upstream, strict=True)]
        leaves = [x._node for x in inputs if x._node]
        found = engine.propagate(engine.reachable(roots), seeds, leaves, create_graph=False)
    reached = [place for place, x in enumerate(inputs) if x._node in found]
    gradients = [found[x._node]._data for x in inputs if x._node is not None and x._node in found]
    trace.take_checks()  # PyTorch's gradients raise nothing that its forward pass doesn't

    residuals = Residuals(gradients, upstream, (), arguments)
    residuals.save_for(gradients)
    stored, restored = _stored(residuals.saved)
    gradients = copied(gradients, dict(zip(residuals.saved, restored.values(), strict=True)))
    needed = set(ancestors(gradients))
    reads = [place for place, x in enumerate(arguments) if x in needed]
    given = [*(arguments[place] for place in reads), *restored, *upstream]
    backward = Program(trace, given, gradients, repeats=True)
    for check in checks:
        trace.check(*check)
    forward = Program(trace, arguments, results + stored, repeats=True)
    return Partition(forward, backward, reads, reached)


def _stored(residuals: Sequence[Node]) -> tuple[list[Node], dict[Node, Node]]:
    """The nodes to store, and for each an input that takes it with the residual as a view of that.

    A program's results are row-major, and a convolution works with its channels last.
    """
    images = set[Node]()
    for node in ancestors(residuals):
        follows = node.op in ELEMENTWISE or node.op in (Nested.CALL, Op.MAX, Op.UNFOLD, Op.RESHAPE)
        is_like = any(x in images and x.shape[:2] == node.shape[:2] for x in node.inputs)
        if node.op in (Op.CONV, Op.CONV_INPUT_GRAD) or (follows and is_like):
            images.add(node)
    stored, restored = [], {}
    for node in residuals:
        last = len(node.shape) - 1
        stored.append(
            building.permute(node, (0, *range(2, last + 1), 1)) if node in images else node
        )
        x = input_like(stored[-1])
        restored[x] = building.permute(x, (0, last, *range(1, last))) if node in images else x
    return stored, restored
