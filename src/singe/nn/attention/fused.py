"""Attention as two composite ops, one for each direction, between which no weights are kept.

The compiler has a kernel for each. Where their bodies are inlined instead, the gradient's weights
are merged with the equal ones of the forward pass.
"""

from __future__ import annotations

from typing import Any

from singe.core.ops import Composite
from singe.graph.attention import ScoreTerms
from singe.nn.attention.weights import mix, scores_of, softmax_parts, weights_of
from singe.tensor import checks
from singe.tensor.autodiff import engine
from singe.tensor.base import Tensor
from singe.tensor.composite import composite
from singe.tensor.ops.movement import broadcast_to, reshaped
from singe.tensor.tape import JointNode, PartialGradients, TapeNode, identity_edges

_TERMS = len(ScoreTerms._fields)


def attention(
    query: Tensor, key: Tensor, value: Tensor, terms: ScoreTerms, grouped: bool
) -> Tensor:
    """The terms get no gradient."""
    rank = max(query.ndim, key.ndim, value.ndim)

    def aligned(x: Any) -> Any:
        """With equal ranks, `vmap` only has to add an axis to each operand."""
        return reshaped(x, checks.padded(x.shape, rank)) if isinstance(x, Tensor) else x

    settings = grouped, *map(aligned, terms)
    matrices = [aligned(x)._alias() for x in (query, key, value)]
    y, peak, total = _forward(*settings, *(x.detach() for x in matrices))
    if not any(x.tracked for x in matrices):
        return y

    def rule(grads: PartialGradients, create_graph: bool) -> tuple[Tensor, ...]:
        operands = matrices if create_graph else [x.detach() for x in matrices]
        along = (grads[0].detach() * y).sum(-1, keepdims=True)
        return _backward(*settings, *operands, grads[0], peak, total, along)

    return JointNode(y, [x._node for x in matrices], rule).output(0, y)


@composite(Composite.ATTENTION)
def _forward(grouped: bool, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The statistics stay apart: a huge peak would swallow the total in their log-sum-exp."""
    terms, (query, key, value) = ScoreTerms(*arguments[:_TERMS]), arguments[_TERMS:]
    scores = scores_of(query, key, terms, grouped)
    y = mix(weights_of(scores, terms), value, grouped)
    peak, total = (broadcast_to(x, (*y.shape[:-1], 1)) for x in softmax_parts(scores)[1:])
    return y, peak, total


@composite(Composite.ATTENTION_GRADIENT)
def _backward(grouped: bool, *arguments: Any) -> tuple[Tensor, ...]:
    """Only the kernel needs the last three arguments. Without them it can be differentiated."""
    terms, (*matrices, grad) = ScoreTerms(*arguments[:_TERMS]), arguments[_TERMS:-3]
    ends = [TapeNode(x, identity_edges(x)) for x in matrices]
    query, key, value = map(Tensor._on_tape, matrices, ends)
    root = mix(weights_of(scores_of(query, key, terms, grouped), terms), value, grouped)._node
    assert root is not None
    nodes = engine.reachable([root], ends.__contains__)
    create_graph = any(x.tracked for x in (*matrices, grad))
    found = engine.propagate(nodes, [(root, grad)], ends, create_graph, through_targets=False)
    return tuple(found[end] for end in ends)
