import gc
import re

import numpy as np
import pytest
import torch
from support.sequences import (
    assert_same_call,
    assert_same_initial_spread,
    assert_same_second_derivatives,
    floats,
    leaves,
)
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import singe
from singe.backends.numpy.backend import FUNCTIONS
from singe.core.ops import Op
from singe.nn.recurrent.cells import GRUCell, LSTMCell, RNNCell
from singe.nn.recurrent.layers import GRU, LSTM, RNN
from singe.tensor.tape import TapeNode

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

DEEP = {"num_layers": 2, "bidirectional": True}
# The class, its settings, and the shapes of the input and of the initial state.
LAYERS = {
    "rnn": ("RNN", DEEP, (3, 4, 5), [(4, 3, 7)]),
    "rnn-relu-unbatched": ("RNN", {"nonlinearity": "relu", "bias": False}, (4, 5), []),
    "gru": ("GRU", DEEP, (3, 4, 5), [(4, 3, 7)]),
    "gru-one-step": ("GRU", {"bias": False}, (3, 1, 5), []),
    "lstm": ("LSTM", {"num_layers": 2}, (3, 4, 5), []),
    "lstm-projected": ("LSTM", {**DEEP, "proj_size": 2}, (3, 4, 5), [(4, 3, 2), (4, 3, 7)]),
    "lstm-unbatched": ("LSTM", {}, (2, 5), [(1, 7), (1, 7)]),
    "rnn-cell": ("RNNCell", {"nonlinearity": "relu"}, (3, 5), [(3, 7)]),
    "rnn-cell-unbatched": ("RNNCell", {}, (5,), []),
    "gru-cell": ("GRUCell", {}, (3, 5), [(3, 7)]),
    "lstm-cell": ("LSTMCell", {"bias": False}, (3, 5), [(3, 7), (3, 7)]),
}


def twins(kind, *sizes, **settings):
    if kind.endswith("Cell"):
        return [getattr(nn, kind)(*sizes, **settings) for nn in (singe.nn, torch.nn)]
    return [getattr(nn, kind)(*sizes, batch_first=True, **settings) for nn in (singe.nn, torch.nn)]


def case(name):
    kind, settings, shape, state = LAYERS[name]
    hx = {key: floats(*s, seed=ord(key)) for key, s in zip("hc", state, strict=False)}
    return *twins(kind, 5, 7, **settings), {"x": floats(*shape), **hx}


def call(layer, x, h=None, c=None, **options):
    return layer(x, h if c is None else (h, c), **options)


@pytest.mark.parametrize("name", LAYERS)
def test_layer_matches_its_twin(name, mode):
    layer, twin, arrays = case(name)
    assert_same_call(mode, layer, twin, call, arrays)


@pytest.mark.parametrize("name", ["gru", "lstm-projected"])
def test_lengths_match_packed_sequences(name, mode):
    def packed(twin, x, lengths, **state):
        sequences = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        output, final = call(twin, sequences, **state)
        return pad_packed_sequence(output, batch_first=True)[0], final

    layer, twin, arrays = case(name)
    arrays["x"][0, 2:] = np.nan
    assert_same_call(mode, layer, twin, call, {**arrays, "lengths": np.array([2, 4, 1])}, packed)


def test_lengths_are_checked_at_run_time_and_may_be_zero(mode):
    layer, x, h = RNN(5, 7).valid(), singe.tensor(floats(2, 3, 5)), singe.ones((1, 2, 7))
    run = mode.wrap(lambda layer, x, h, lengths: layer(x, h, lengths=lengths))
    output, h_n = run(layer, x, h, singe.tensor([0, 3]))
    assert not output.numpy()[0].any()
    assert h_n.tolist()[0][0] == [1] * 7
    for wrong in (4, -1):
        with pytest.raises(
            singe.SingeError, match=f"RNN: lengths must be from 0 to 3, got {wrong}"
        ):
            run(layer, x, h, singe.tensor([1, wrong]))
    np.testing.assert_allclose(layer(x, h, lengths=[0, 3])[0].numpy(), output.numpy(), atol=1e-6)


@pytest.mark.parametrize(("kind", "settings"), [("GRU", {}), ("LSTM", {"proj_size": 2})])
def test_second_derivatives(kind, settings, mode):
    layer, twin = twins(kind, 2, 3, **settings)
    assert_same_second_derivatives(mode, layer, twin, lambda m, x: m(x)[0], floats(2, 3, 2))


def test_gradients_from_one_early_step_of_a_partly_frozen_layer():
    layer, x = GRU(5, 7), singe.tensor(floats(3, 4, 5))
    whole = layer(x[:, :2])[0][:, 1].sum().backward()
    grads = layer.freeze("weight_hh_l0")(x)[0][:, 1].sum().backward()
    assert layer.weight_hh_l0 not in grads
    bias = layer.bias_hh_l0
    np.testing.assert_allclose(grads[bias].numpy(), whole[bias].numpy(), atol=1e-6)


def test_dropout_acts_only_between_layers_and_only_in_training(mode):
    layer, x = LSTM(5, 7, 2, dropout=1.0), singe.tensor(floats(3, 4, 5))
    run = mode.wrap(lambda layer, x: layer(x)[0])
    assert run(layer, x).numpy().all()
    np.testing.assert_array_equal(run(layer, x).numpy(), run(layer, -x).numpy())
    assert (run(layer.valid(), x) != run(layer.valid(), -x)).numpy().all()
    with pytest.warns(singe.SingeWarning, match="GRU: dropout acts between layers"):
        GRU(5, 7, dropout=0.5)


@pytest.mark.parametrize(("kind", "shape"), [(LSTM, (2, 9, 5)), (GRUCell, (2, 5))])
def test_half_precision_is_rounded_only_at_the_end(kind, shape, mode):
    layer, x = kind(5, 7).astype(singe.float16).valid(), singe.tensor(floats(*shape), singe.float16)
    exact = leaves(layer.astype(singe.float32)(x.astype(singe.float32)))
    for y, wanted in zip(leaves(mode.run(layer, x)), exact, strict=True):
        assert y.dtype is singe.float16
        np.testing.assert_allclose(y.numpy(), wanted.numpy(), rtol=2**-11, atol=1e-6)


def test_an_empty_batch_has_zero_gradients(mode):
    def function(layer, x):
        output, _ = layer(x)
        return output, output.sum().backward()[layer.weight_hh_l0]

    output, grad = mode.run(function, GRU(5, 7), singe.zeros((0, 2, 5)))
    assert output.shape == (0, 2, 7)
    assert not grad.numpy().any()


@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_time_steps_share_kernels_and_one_product_for_the_weight_gradient(kind):
    step = singe.jit(lambda layer, x: layer(x)[0].sum().backward())
    short, long = (step.explain(kind(5, 7), singe.zeros((3, n, 5))) for n in (20, 40))

    def in_loops(text):
        return re.findall(r"^ {7,}\d+ (\w+ .*;)", text, re.MULTILINE)

    assert 0 < len(in_loops(short)) < 15
    assert in_loops(short) == in_loops(long)
    assert long.count("loop of 40 steps") == 2
    # The state's product, and that of its gradient. The weight's gradient follows the loop.
    assert sum(call.startswith("product") for call in in_loops(long)) == 2


@pytest.mark.parametrize("kind", [RNN, GRU, LSTM])
def test_uncompiled_steps_share_one_product_for_the_weight_gradient(kind, monkeypatch):
    layer, matmul, sizes = kind(5, 7, device="numpy"), np.matmul, []
    loss = layer(singe.ones((3, 20, 5), device="numpy"))[0].sum()

    def counted(*operands, **options):
        product = matmul(*operands, **options)
        sizes.append(product.size)
        return product

    monkeypatch.setitem(FUNCTIONS, Op.MATMUL, counted)
    loss.backward()
    assert sizes.count(layer.weight_hh_l0.size) == 1


def test_the_tape_is_freed_without_the_cycle_collector():
    def nodes():
        return sum(issubclass(type(found), TapeNode) for found in gc.get_objects())

    layer = LSTM(5, 7, proj_size=2)
    gc.collect()
    gc.disable()
    try:
        before = nodes()
        layer(singe.ones((3, 4, 5)))[0].sum().backward(create_graph=True)
        assert nodes() == before
    finally:
        gc.enable()


@pytest.mark.parametrize(("kind", "settings"), [("LSTM", {"proj_size": 9}), ("GRUCell", {})])
def test_initial_weights_are_spread_as_in_pytorch(kind, settings):
    torch.manual_seed(0)
    assert_same_initial_spread(*twins(kind, 11, 100, **settings))


def ones(*shape):
    return singe.ones(shape)


MISTAKES = {
    "LSTM: batch_first=False is not supported": lambda: LSTM(5, 7, batch_first=False),
    "LSTM: proj_size 7 must be less": lambda: LSTM(5, 7, proj_size=7),
    "GRU has no argument proj_size": lambda: GRU(5, 7, proj_size=2),
    "GRU: num_layers must be at least 1": lambda: GRU(5, 7, 0),
    "GRU: dropout must be from 0 to 1": lambda: GRU(5, 7, 2, dropout=2),
    "RNN: nonlinearity must be": lambda: RNN(5, 7, nonlinearity="gelu"),
    "RNNCell: nonlinearity must be": lambda: RNNCell(5, 7, nonlinearity="gelu"),
    "RNN: the input must be [batch, length, 5]": lambda: RNN(5, 7)(ones(2, 3, 4)),
    "RNN: the input is float16": lambda: RNN(5, 7)(ones(3, 5).astype(singe.float16)),
    "RNN: the input of shape (2, 0, 5) has no time": lambda: RNN(5, 7)(ones(2, 0, 5)),
    "hx must have shape (1, 2, 7), got (2, 1, 7)": lambda: GRU(5, 7)(ones(2, 3, 5), ones(2, 1, 7)),
    "LSTM: hx must be a pair": lambda: LSTM(5, 7)(ones(2, 3, 5), ones(2, 2, 7)),
    "GRU: expected a tensor, got tuple": lambda: GRU(5, 7)(ones(3, 5), (ones(1, 7), ones(1, 7))),
    "lengths must have shape (2,)": lambda: GRU(5, 7)(ones(2, 3, 5), lengths=[3]),
    "GRU: lengths must be ints": lambda: GRU(5, 7)(ones(2, 3, 5), lengths=ones(2)),
    "GRUCell: the input must be [batch, 5]": lambda: GRUCell(5, 7)(ones(2, 3, 5)),
    "c_0 must have shape (2, 7)": lambda: LSTMCell(5, 7)(ones(2, 5), (ones(2, 7), ones(1, 7))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_mistakes_are_explained(message):
    with pytest.raises(singe.SingeError, match=re.escape(message)):
        MISTAKES[message]()
