"""Composite ops in a graph: nested traces, several results, captured values, and inlining."""

import dataclasses

import numpy as np
import pytest
from support.passes import text, traced

import singe
from singe import nn
from singe.core.ops import Op
from singe.graph.node import Graph, Nested, Node
from singe.graph.printing import text_of
from singe.graph.rewrite import inline_calls
from singe.graph.verify import VerificationError, verify
from singe.tensor.composite import composite


def calls(graph):
    return [node.attrs.name for node in graph.nodes() if node.op is Nested.CALL]


def test_a_composite_op_is_one_node_with_a_body():
    assert text_of(traced(lambda x: nn.softmax(x, 1), (2, 3))) == text("""
        in0: float32[2, 3]
        v0: float32[2, 3] = softmax(in0, 1)
            in0: float32[2, 3]
            v0: float32[2, 1] = max(in0, (1))
            v1: float32[2, 3] = subtract(in0, v0)
            v2: float32[2, 3] = exp(v1)
            v3: float32[2, 1] = sum(v2, (1))
            v4: float32[2, 3] = divide(v2, v3)
            return v4
        return v0
    """)


def test_later_results_are_picked_and_unused_ones_go_with_inlining():
    three = composite("three")(lambda x: (x.exp(), x.log(), x.tanh()))
    graph = traced(lambda x: three(x)[2], (2,))
    assert text_of(graph).endswith("v1: float32[2] = result(v0, 2)\nreturn v1")
    assert text_of(inline_calls(graph)) == "in0: float32[2]\nv0: float32[2] = tanh(in0)\nreturn v0"


def test_nested_traces_capture_outer_values_and_constants():
    table = singe.tensor([1.0, 2.0])

    def function(x, y):
        inner = composite("inner")(lambda z: z * y + table)
        return composite("outer")(lambda z: inner(z.exp()))(x)

    graph = traced(function, (2,), (2,))
    verify(graph)
    assert text_of(graph) == text("""
        in0: float32[2]
        in1: float32[2]
        v0: float32[2] = constant()
        v1: float32[2] = outer(in0, in1, v0)
            in0: float32[2]
            in1: float32[2]
            in2: float32[2]
            v0: float32[2] = exp(in0)
            v1: float32[2] = inner(v0, in1, in2)
                in0: float32[2]
                in1: float32[2]
                in2: float32[2]
                v0: float32[2] = multiply(in0, in1)
                v1: float32[2] = add(v0, in2)
                return v1
            return v1
        return v1
    """)
    assert [node.attrs.values.tolist() for node in graph.constants] == [[1, 2]]


def test_draws_checks_and_plain_results_inside_a_body(mode):
    @composite("mixed")
    def mixed(x, index):
        singe.take(x, index)
        return x, x + singe.random.uniform(x.shape), x

    def function(x, index):
        before = singe.random.uniform(x.shape)
        return *mixed(x, index), before + singe.random.uniform(x.shape)

    results = []
    for run in (function, singe.jit(function)):
        singe.seed(3)
        results.append([y.tolist() for y in run(singe.ones(3), singe.tensor([2]))])
        with pytest.raises(IndexError):
            run(singe.ones(3), singe.tensor([3]))
    assert results[0] == results[1]


def test_a_tensor_that_escapes_from_a_body_is_refused():
    kept = []
    leaky = composite("leaky")(lambda x: kept.append(x.exp()) or x + 1)
    with pytest.raises(singe.SingeError, match="escaped"):
        singe.jit(lambda x: leaky(x) + kept[0])(singe.ones(2))


def test_an_op_with_a_gradient_rule_keeps_its_name_in_training():
    def step(x):
        x = x.require_grad()
        y = nn.log_softmax(nn.gelu(nn.layer_norm(x, 3)))
        return y.sum().backward()[x]

    assert calls(traced(step, (2, 3))) == ["gelu", "log_softmax"]


def test_attention_and_norms_keep_their_names_in_inference():
    layer = nn.TransformerEncoderLayer(4, 2, 8).valid()
    assert calls(traced(layer, (1, 3, 4))) == ["attention", "layer_norm", "layer_norm"]
    assert calls(traced(nn.BatchNorm1d(4).valid(), (3, 4))) == ["batch_norm"]


def test_bodies_that_differ_get_programs_of_their_own():
    results = [singe.jit(composite("same")(f))(singe.ones(1)) for f in (singe.exp, singe.log)]
    np.testing.assert_allclose([y.item() for y in results], [np.e, 0], 1e-6)


def test_the_verifier_looks_into_bodies():
    graph = traced(nn.gelu, (2,))
    (call,) = graph.outputs
    body = call.attrs.body
    wrong = Node(Op.LESS, body.inputs * 2, (2,), singe.float32)
    attrs = call.attrs._replace(body=dataclasses.replace(body, outputs=(wrong,)))
    with pytest.raises(VerificationError, match="wrong type"):
        verify(Graph(graph.inputs, (Node(Nested.CALL, call.inputs, (2,), call.dtype, attrs),)))
    with pytest.raises(VerificationError, match="not the body's result"):
        verify(Graph(graph.inputs, (Node(Nested.RESULT, (call,), (2,), call.dtype, 1),)))


def test_equal_calls_share_a_body_and_keep_their_own_layers():
    model = nn.Sequential(nn.Softmax(0), nn.Softmax(0), nn.Softmax(1))
    graph = traced(model, (2, 3))
    first, second, third = (node.attrs.body for node in graph.nodes() if node.op is Nested.CALL)
    assert first is second is not third
    exponentials = [node for node in inline_calls(graph).nodes() if node.op is Op.EXP]
    assert [node.origin.layer for node in exponentials] == ["0", "1", "2"]


def test_each_call_of_a_body_draws_and_checks_for_itself(mode):
    noisy = composite("noisy")(lambda x: x + singe.random.uniform(x.shape))
    first, second = singe.jit(lambda x: (noisy(x), noisy(x)))(singe.zeros(3))
    assert first.tolist() != second.tolist()
    take = composite("take")(singe.take)
    with pytest.raises(IndexError, match="5"):
        singe.jit(lambda x, i: take(x, i) + take(x, i + 5))(singe.ones(3), singe.tensor([0]))
