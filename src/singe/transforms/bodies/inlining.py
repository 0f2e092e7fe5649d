"""A traced body copied into the enclosing trace, whose gradient computes its values again."""

from __future__ import annotations

from typing import NamedTuple

from singe.core.ops import Op
from singe.graph.building import barrier
from singe.graph.control_flow import copied
from singe.graph.node import Node
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.tape import PartialGradients, TapeNode
from singe.transforms.bodies.body import Body, on_tape, results_in_trace
from singe.transforms.bodies.effects import Failures


class Inlined(NamedTuple):
    body: Body
    outputs: list[Tensor]

    def run(self, after: Node | None = None) -> list[Tensor]:
        """With `after`, no value is shared with an earlier copy, or computed before that node."""
        body, failures = self.body, Failures([])
        roots = body.nodes(failures.outputs_of(body) + self.outputs)
        operands = {
            inside: x if after in (None, x) or x.op is Op.FULL else barrier(x, after or x)
            for x, inside in body.captured(roots)
        }
        code, witness, *results = results_in_trace(copied(roots, operands))
        failures.report(code, witness)
        return on_tape(results, [self], [], self._gradients)

    def _gradients(self, grads: PartialGradients, create_graph: bool) -> dict[TapeNode, Tensor]:
        body, used = self.body, sorted(grads)
        found = body.pullback([(self.outputs[n], body.bound(grads[n])) for n in used], create_graph)
        nodes = dispatch.nodes_of(body.name, [grads[n] for n in used])
        results = Inlined(body, list(found.values())).run(max(nodes, key=lambda x: x.serial))
        return dict(zip(found, results, strict=True))
