from support.passes import text, traced

import singe
from singe.core.ops import Op
from singe.graph.node import Node
from singe.graph.printing import text_of
from singe.graph.rewrite import Rewriter


def double_negation(rewriter, node):
    match node:
        case Node(Op.NEGATIVE, [Node(Op.NEGATIVE, [x])]):
            return x
    return None


def subtraction(rewriter, node):
    match node:
        case Node(Op.SUBTRACT, [x, y]):
            return rewriter.like(node, Op.ADD, (x, rewriter.like(y, Op.NEGATIVE, (y,))))
    return None


def test_rules_apply_to_what_other_rules_build_and_equal_nodes_merge():
    graph = traced(lambda x, y: (x - -y) * (x + y), (2,), (2,))
    assert text_of(Rewriter([double_negation, subtraction]).rewrite(graph)) == text("""
        in0: float32[2]
        in1: float32[2]
        v0: float32[2] = add(in0, in1)
        v1: float32[2] = multiply(v0, v0)
        return v1
    """)


def test_zeros_of_either_sign_stay_apart_and_checks_are_kept():
    graph = traced(lambda x, i: (singe.take(x, i) * 0.0, x * -0.0), (2,), ((2,), singe.int64))
    rewritten = Rewriter([]).rewrite(graph)
    assert [repr(y.inputs[1].attrs) for y in rewritten.outputs] == ["0.0", "-0.0"]
    assert [check.error for check in rewritten.checks] == [check.error for check in graph.checks]
    assert len(graph.checks) == 1
