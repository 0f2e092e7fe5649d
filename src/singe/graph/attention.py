"""The two composite ops of attention, which passes keep whole for the sake of their kernels."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from singe.core.ops import ELEMENTWISE, VIEWS, Composite, Op
from singe.graph.node import Nested, Node

_NAMES = (Composite.ATTENTION, Composite.ATTENTION_GRADIENT)
_FORMULAS = frozenset({*ELEMENTWISE, *VIEWS, Op.RANDOM_BITS})


class ScoreTerms(NamedTuple):
    """What acts on each score, in this order. Each broadcasts to the scores, and may be None."""

    scale: Any
    bias: Any
    visible: Any
    dropped: Any
    """After the softmax: the weights that dropout zeroes."""
    boost: Any
    """The factor for the others."""


class Arguments(NamedTuple):
    """Those of a call. A term may be a number."""

    matrices: Sequence[Node]
    """The query, key and value. A gradient also has the output's gradient, and three columns with
    a row for each query: the two statistics of the softmax, and the output times its gradient."""
    terms: ScoreTerms

    @classmethod
    def of(cls, call: Node, operands: Sequence[Node]) -> Arguments:
        _grouped, *arguments = call.attrs.arguments(operands)
        count = len(ScoreTerms._fields)
        return cls(arguments[count:], ScoreTerms(*arguments[:count]))


def is_attention(node: Node) -> bool:
    return node.op is Nested.CALL and node.attrs.name in _NAMES


def dropout_formulas(nodes: Iterable[Node]) -> set[Node]:
    """The nodes that lead from random bits to these calls' dropout masks."""
    calls = filter(is_attention, nodes)
    pending = [x for call in calls if (x := Arguments.of(call, call.inputs).terms.dropped)]
    found = set[Node]()
    for node in pending:
        if node.op in _FORMULAS:
            found.add(node)
            pending += (x for x in node.inputs if x.size == node.size)
    return found
