import pickle
import re
import weakref

import pytest
from support.loops import assert_as_in_python, assert_same, gradients

import singe
from singe import nn, optim
from singe.graph.node import gc_paused
from singe.random import normal


def block(width=4):
    inner = (
        nn.Linear(width, 4 * width, bias=False),
        nn.BatchNorm1d(4 * width),
        nn.GELU(),
        nn.Dropout(0.3),
    )
    return nn.Sequential(*inner, nn.Linear(4 * width, width))


def test_a_step_is_the_same_with_dropout_and_running_state(mode):
    def run(xp, model, x):
        y = x
        for _ in range(2):
            y = y + xp.checkpoint(model)(y)
        return y, optim.SGD(lr=0.1).init(model).step(model, (y * y).mean().backward())[0]

    assert_as_in_python(mode, run, block(), normal((6, 4)))


def test_a_function_nests_and_has_second_derivatives(mode):
    def run(xp, model, x):
        def layer(h, _):
            return xp.checkpoint(lambda h, k: {"h": model(h) * k, "k": k})(h, k=2)["h"], None

        x = x.require_grad()
        y = xp.checkpoint(lambda: xp.scan(layer, x, length=2)[0])()
        slope = singe.grad(y.sin().sum(), x, create_graph=True)
        return slope, gradients((slope * slope).sum(), model, x)

    assert_as_in_python(
        mode, run, block().astype(singe.float64), normal((6, 4), dtype=singe.float64)
    )


def test_a_module_keeps_its_class_paths_and_record():
    plain = nn.Sequential(block(), block())
    model = plain.replace({"0": singe.checkpoint(plain[0])})
    assert type(model[0]) is nn.Sequential
    assert model.parameters().keys() == plain.parameters().keys()
    assert model.param_ids() == plain.param_ids()
    loaded = singe.from_record(singe.to_record(plain), like=model)
    for copy in (loaded, model.valid().train(), pickle.loads(pickle.dumps(model))):
        assert_same(copy.tensors(), plain.tensors())
        assert (copy[0]._mode.checkpointed, copy[1]._mode.checkpointed) == (True, False)


def arena(layers, shape):
    model = nn.Sequential(*layers)
    step = singe.jit(lambda m, o, x: o.step(m, m(x).mean().backward()))
    text = step.explain(model, optim.SGD(lr=0.1).init(model), singe.ones(shape))
    return float(re.search(r"arena ([\d.]+) MiB", text)[1])


def test_checkpoints_on_many_blocks_shrink_the_arena():
    blocks, shape = [block(16) for _ in range(12)], (2048, 16)
    assert arena(map(singe.checkpoint, blocks), shape) < arena(blocks, shape) / 3


class Recurrent(nn.Module):
    def __init__(self):
        self.lstm = nn.LSTM(64, 64, batch_first=True)

    def forward(self, x):
        return self.lstm(x)[0]


def test_checkpoints_on_long_recurrent_layers_shrink_the_arena():
    layers, shape = [Recurrent() for _ in range(8)], (4, 5000, 64)
    assert arena(map(singe.checkpoint, layers), shape) < arena(layers, shape) / 2


@pytest.mark.parametrize("transform", [singe.checkpoint, singe.vmap])
def test_an_uncompiled_call_frees_its_values_without_the_collector(transform):
    f, x = transform(nn.Sequential(nn.Linear(3, 3), nn.GELU(), nn.Softmax(-1))), normal((4, 3))
    values = weakref.ref(x._data)
    with gc_paused():
        f(x).sum().backward()
        del x
        assert values() is None
