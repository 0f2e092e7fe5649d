"""A traced body applied to each item of a batch at once, and its gradient."""

from __future__ import annotations

import dataclasses
from typing import Any

from singe.graph.attention import is_attention
from singe.graph.batching import Batcher, Value
from singe.graph.free_sizes import symbolic
from singe.graph.node import Graph
from singe.graph.rewrite import inline_calls
from singe.tensor import dispatch
from singe.tensor.base import Tensor
from singe.tensor.tape import PartialGradients, TapeNode
from singe.transforms.bodies.body import Body, Input, on_tape, results_in_trace
from singe.transforms.bodies.effects import Failures


@dataclasses.dataclass
class TracedMap:
    """The results are the outputs that are stacked, and then those that are summed."""

    body: Body
    size: Any
    mapped: list[Input]
    stacked: list[Tensor]
    summed: list[Tensor]
    varies: list[bool] = dataclasses.field(default_factory=list)
    """After `run`: for each stacked output, whether it may differ between the items."""

    def run(self) -> list[Tensor]:
        body, failures, outputs = self.body, Failures([]), self.stacked + self.summed
        roots = body.nodes(failures.outputs_of(body) + outputs)
        insides = [x.inner._data for x in self.mapped]
        captured = body.captured(roots, insides)
        graph = Graph((*insides, *(x.inside for x in captured)), tuple(roots))
        graph = inline_calls(graph, keep=is_attention)
        outsides = dispatch.nodes_of(body.name, [x.outer for x in self.mapped])
        operands = [
            *(Value(x, True) for x in outsides),
            *(Value(x.outside, False) for x in captured),
        ]

        batcher, end = Batcher(symbolic(self.size)), len(roots) - len(self.summed)
        values = batcher.run(graph, operands)
        self.varies = [values[y].is_batched for y in graph.outputs[2:end]]
        stacks = [batcher.whole(values[y]) for y in graph.outputs[:end]]
        code, witness, *results = results_in_trace(
            stacks + batcher.totals(graph.outputs[end:], values)
        )
        failures.report(code, witness)
        return on_tape(results, [(body, outputs)], self.mapped, self._gradients)

    def _gradients(self, grads: PartialGradients, create_graph: bool) -> dict[TapeNode, Tensor]:
        body, outputs, mapped, seeds = self.body, self.stacked + self.summed, list(self.mapped), []
        for n, grad in sorted(grads.items()):
            if n < len(self.stacked):
                seed = body.input(outputs[n].shape, grad.dtype, tracked=grad.tracked)
                mapped.append(Input(grad, seed))
            else:
                seed = body.bound(grad)
            seeds.append((outputs[n], seed))
        found = body.pullback(seeds, create_graph)
        own = {x.inner._node for x in self.mapped}
        stacked = {end: grad for end, grad in found.items() if end in own}
        summed = {end: grad for end, grad in found.items() if end not in own}
        backward = TracedMap(body, self.size, mapped, list(stacked.values()), list(summed.values()))
        return dict(zip(stacked | summed, backward.run(), strict=True))
