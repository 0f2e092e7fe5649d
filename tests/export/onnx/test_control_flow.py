"""Loops, branches and the other transforms in ONNX Runtime."""

import collections

import numpy as np
import pytest
from export.onnx.exported import normal

import singe
from singe import export, nn

STEPS = {"xs": ("length", "batch")}


def step(carry, x):
    return (carry * 0.5 + x).tanh(), carry.sum(-1)


def halved(x, **options):
    return singe.while_loop(lambda v: (v * v).sum() > 0.1, lambda v: v.sin() / 2, x, **options)


def signed(x):
    return singe.cond(x.sum() > 0, lambda v: v.exp(), lambda v: -v * x, x)


def gradient(function):
    return lambda x: singe.grad((function(y := x.require_grad()) ** 2).sum(), y)


def weights_gradient(xs):
    w = normal(3, 3).require_grad()
    carry, ys = singe.scan(lambda h, x: ((h @ w + x).tanh(), h), xs[0], xs)
    return singe.grad(carry.sum() + (ys * ys).sum(), w)


PROGRAMS = {
    "scan": ("Scan", lambda xs: singe.scan(step, xs[0], xs)),
    "reverse": ("Scan", lambda xs: singe.scan(step, xs[0], xs, reverse=True)),
    "no-carry": ("Scan", lambda xs: singe.scan(lambda _, x: (None, x * xs[0]), None, xs)[1]),
    "no-rows": ("Scan", lambda xs: singe.scan(lambda c, x: (c * x, None), xs[0], xs)[0]),
    "passed-on": ("Scan", lambda xs: singe.scan(lambda c, x: (x, (c, x, x, xs[0])), xs[0], xs)),
    "counter": ("Loop", lambda xs: singe.scan(lambda n, _: (n + 1, n), 0, length=len(xs))),
    "counted-back": (
        "Loop",
        lambda xs: singe.scan(lambda c, _: step(c, xs[0]), xs[-1], length=3, reverse=True),
    ),
    "may-be-empty": ("Loop", lambda xs: singe.scan(step, xs[0], xs[1:], reverse=True)),
    "empty": ("Loop", lambda xs: singe.scan(step, xs[0], xs[:0])),
    "empty-rows": ("Loop", lambda xs: singe.scan(step, xs[0, 1:], xs[:, 1:])),
    "while": ("Loop", halved),
    "bounded-while": ("Loop", lambda xs: halved(xs, max_steps=20)),
    "never-entered": ("Loop", lambda xs: halved(xs * 1e-3, max_steps=0)),
    "cond": ("If", lambda xs: (signed(xs), signed(-xs))),
    "cond-of-numbers": ("If", lambda xs: singe.cond(xs.sum() > 0, lambda: 1.0, lambda: 2.0)),
    "nested": (
        "Scan",
        lambda xs: singe.scan(lambda c, x: (signed(halved(c) + x), signed(x)), xs[0], xs),
    ),
    "loop-in-a-branch": (
        "If",
        lambda xs: singe.cond(xs.sum() > 0, halved, lambda v: singe.scan(step, v[0], v)[0] + v, xs),
    ),
    "scan-gradient": ("Scan", gradient(lambda xs: singe.scan(step, xs[0], xs)[1])),
    "weights-gradient": ("Scan", weights_gradient),
    "while-gradient": ("Loop", gradient(lambda xs: halved(xs, max_steps=20))),
    "cond-gradient": ("If", gradient(signed)),
    "vmap": ("Where", singe.vmap(signed)),
    "vmap-of-scan": ("Scan", singe.vmap(lambda xs: singe.scan(step, xs[0], xs), 1)),
    "vmap-of-while": ("Loop", singe.vmap(lambda x: halved(x, max_steps=20))),
    "vmap-of-while-gradient": ("Loop", singe.vmap(gradient(lambda x: halved(x, max_steps=20)))),
    "jvp": ("Scan", lambda xs: singe.jvp(lambda v: singe.scan(step, v[0], v), (xs,), (xs * 2,))),
    "jacobian": ("Tanh", lambda xs: singe.jacobian(lambda v: v.tanh().sum(0))(xs)),
    "hessian": ("Scan", singe.hessian(lambda xs: singe.scan(step, xs[0], xs)[0].sum())),
    "checkpoint": ("Sin", gradient(singe.checkpoint(lambda xs: xs.sin() * xs))),
}


def ops_within(graph):
    """Those of its subgraphs, at any depth."""
    bodies = [x.g for node in graph.node for x in node.attribute if x.HasField("g")]
    own = collections.Counter(node.op_type for body in bodies for node in body.node)
    return sum(map(ops_within, bodies), own)


@pytest.mark.parametrize("name", PROGRAMS)
def test_right_at_every_length_and_batch(exported, name):
    op, program = PROGRAMS[name]
    graph = exported(lambda xs: program(xs), normal(3, 2, 3), free_axes=STEPS)
    assert op in graph.ops
    for length, batch in ((1, 1), (1, 3), (2, 1), (5, 2)):
        graph.assert_matches(normal(length, batch, 3))


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16, singe.float64, singe.int8])
def test_carries_and_rows_of_other_types(exported, dtype):
    def model(xs):
        carry, ys = singe.scan(lambda c, x: (c + x, (c, c > x)), xs[0], xs)
        doubled = singe.while_loop(lambda v: v.max() < 20, lambda v: v + v, carry, max_steps=9)
        return ys, singe.cond(xs.max() > 2, lambda: doubled, lambda: carry)

    xs = singe.tensor(np.arange(1, 7).reshape(3, 2), dtype)
    graph = exported(model, xs)
    graph.assert_matches(xs)
    graph.assert_matches(xs[:1])


def test_a_loop_that_outlasts_max_steps_fails_in_the_runtime(exported):
    def model(n):
        return singe.while_loop(lambda i: i < n, lambda i: i + 1, 0, max_steps=5)

    graph = exported(model, singe.tensor(2))
    assert graph(singe.tensor(5)) == [5]
    with pytest.raises(Exception, match="max_steps_exceeded"):
        graph(singe.tensor(6))


@pytest.mark.parametrize("transform", [lambda f: lambda ids: f(ids[1]), singe.vmap])
def test_the_other_branchs_bad_index_does_no_harm(exported, transform):
    table = normal(4, 2)

    def lookup(n):
        return singe.cond(n < 4, lambda: table[n], lambda: singe.zeros((2,)))

    ids = singe.tensor([3, 9, 0])
    exported(lambda ids: transform(lookup)(ids), ids).assert_matches(ids)


def test_a_bad_index_in_a_loop_fails_and_its_check_leaves_no_carry(exported):
    table = normal(4, 2)
    graph = exported(
        lambda ids: singe.scan(lambda c, n: (c + table[n], None), table[0], ids)[0],
        singe.tensor([1, 2]),
    )
    assert [len(node.output) for node in graph.graph.node if node.op_type == "Scan"] == [1]
    with pytest.raises(Exception, match="out of data bounds"):
        graph(singe.tensor([1, 4]))


def test_layers_fuse_in_a_body_as_outside(exported):
    class Repeated(nn.Module):
        def __init__(self):
            self.block = nn.Sequential(
                nn.Conv2d(2, 2, 3, padding=1),
                nn.BatchNorm2d(2),
                nn.ReLU(),
                nn.MaxPool2d(3, 1, 1),
                nn.LayerNorm(4),
                nn.Flatten(),
                nn.Linear(32, 32),
                nn.Softmax(1),
                nn.Unflatten(1, (2, 4, 4)),
            )

        def forward(self, x):
            return singe.scan(lambda x, _: (self.block(x), None), x, length=3)[0]

    model, x = Repeated(), normal(2, 2, 4, 4)
    outside, graph = exported(model.block, x), exported(model, x)
    graph.assert_matches(normal(3, 2, 4, 4))
    assert ops_within(graph.graph) == outside.ops + collections.Counter(["Identity"])
    assert "block.6.weight" in graph.initializers


def test_a_deep_stack_is_one_body(exported):
    class Deep(nn.Module):
        def __init__(self):
            layers = [nn.TransformerEncoderLayer(8, 2, 16) for _ in range(5)]
            self.layers = nn.stack_modules(layers)

        def forward(self, x):
            return singe.scan(lambda x, layer: (layer(x), None), x, self.layers)[0]

    graph = exported(Deep(), normal(2, 3, 8), free_axes={"x": ("batch", "length")})
    graph.assert_matches(normal(3, 5, 8))
    assert ops_within(graph.graph)["Softmax"] == 1


def test_a_checkpointed_module_gives_the_same_ops(exported):
    model, x = nn.TransformerEncoderLayer(8, 2, 16), normal(2, 3, 8)
    assert exported(singe.checkpoint(model), x).ops == exported(model, x).ops


def test_a_draw_in_a_body_is_refused(exported):
    def noisy(carry, x):
        return carry + x * singe.random.normal(x.shape), None

    line = rf"test_control_flow\.py:{noisy.__code__.co_firstlineno + 1}\b"
    with pytest.raises(export.ExportError, match=f"{line}.*draws random numbers"):
        exported(lambda xs: singe.scan(noisy, xs[0], xs)[0], normal(2, 3))


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("has_lengths", [False, True])
def test_a_recurrent_layer_has_a_free_length(exported, layer, has_lengths):
    def lengths(*values):
        return {"lengths": singe.tensor(values)} if has_lengths else {}

    model, axes = layer(3, 4, 2, bidirectional=True), {"input": ("batch", "length")}
    graph = exported(model, normal(2, 3, 3), free_axes=axes, **lengths(3, 2))
    assert graph.ops["Scan"] == 4
    assert graph.outputs["output.0"] == ["batch", "length", 8]
    graph.assert_matches(normal(1, 1, 3), **lengths(1))
    graph.assert_matches(normal(3, 40, 3), **lengths(7, 40, 1))
