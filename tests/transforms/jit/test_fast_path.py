"""Generated code first compares a call with recent ones. No difference may slip through that."""

import dataclasses

import numpy as np
import pytest

import singe
from singe import nn, optim
from singe.transforms.jit.function import Compiled

X = np.float32([[1, 2], [3, 4]])


def describe(value, scale=1.0):
    if isinstance(value, singe.Tensor):
        return f"{type(value).__name__} {value.shape} {value.dtype} {value.tracked}", value * scale
    if isinstance(value, dict):
        return {key: describe(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return type(value).__name__, [describe(part) for part in value]
    return (value.training, value(singe.tensor(X))) if isinstance(value, nn.Module) else repr(value)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("x", "x[:1]"),
        ("x", "x.astype(singe.float64)"),
        ("x", "x.require_grad()"),
        ("x", "nn.Constant(x)"),
        ("x", "x.to('numpy')"),
        ("(x, x)", "[x, x]"),
        ("(x, x)", "(x, x, x)"),
        ("(x, 1)", "(x, True)"),
        ("(x, 'a')", "(x, 'b')"),
        ("{'a': x, 'b': -x}", "{'b': x, 'a': -x}"),
        ("(x, 1000)", "(x, 1000.0)"),
        ("(x, 1000)", "(x, 1001)"),
        ("X", "X[:1]"),
        ("X", "X.T"),
        ("X", "X.astype(np.int32)"),
        ("X", "X.astype('>f4')"),
        ("X", "x"),
        ("layer.weight", "layer.valid().weight"),
        ("(layer.weight, layer.bias)", "(layer.weight, layer.weight)"),
        ("layer", "layer.valid()"),
        ("layer", "layer.map(lambda _, p: p + 1)"),
    ],
)
def test_a_different_argument_is_noticed(first, second):
    names = {"singe": singe, "nn": nn, "x": singe.tensor(X), "layer": nn.Linear(2, 2)}
    names |= {"np": np, "X": X}
    compiled = singe.jit(describe)
    for text in (first, first, first, second, second, second, first):
        value = eval(text, names)
        assert repr(compiled(value)) == repr(singe.jit(describe)(value))


def test_a_float_is_read_anew_and_a_further_argument_is_noticed():
    compiled, x = singe.jit(describe), singe.ones(())
    found = [compiled(x, *more)[1].item() for more in ([], [], [2.0], [3.0], [4], [])]
    assert found == [1, 1, 2, 3, 4, 1]


def test_models_that_take_turns_keep_their_own_weights_and_ids():
    def step(model, optimizer, x):
        return optimizer.step(model, model(x).sum().backward())

    compiled, x = singe.jit(step, donate=("model", "optimizer")), singe.tensor(X)
    starts = [nn.Linear(2, 2) for _ in range(2)]
    runs, expected = ([(m.to("cpu"), optim.SGD(lr=1).init(m)) for m in starts] for _ in range(2))
    kept = []
    for turn in (0, 0, 0, 1, 1, 0, 1, 1, 1, 1):
        if len(kept) < 2 and turn:
            kept.append((runs[turn][0].weight, runs[turn][0].weight.tolist()))
        runs[turn], expected[turn] = compiled(*runs[turn], x), step(*expected[turn], x)
    for (model, _), (reference, _) in zip(runs, expected, strict=True):
        assert model.param_ids() == reference.param_ids()
        assert model.weight.tolist() == reference.weight.tolist()
    assert all(weight.tolist() == values for weight, values in kept)


@pytest.fixture
def general_calls(monkeypatch):
    """Grows with each call that no fast path takes."""
    calls, general = [], Compiled._call_generally
    monkeypatch.setattr(Compiled, "_call_generally", lambda *a: calls.append(1) or general(*a))
    return calls


@dataclasses.dataclass
class Batch:
    x: singe.Tensor
    weight: float


LAYER = nn.Linear(2, 2).valid()


@pytest.mark.parametrize(
    ("function", "call"),
    [
        (lambda model, x: model(x), lambda f, k: f(LAYER, X * k)),
        (lambda x: LAYER(x), lambda f, k: f(X * k)),
        (lambda x: x @ LAYER.weight, lambda f, k: f(singe.tensor(X * k))),
        (lambda model, x: model(x), lambda f, k: f(LAYER.train(), X * k)),
        (lambda x, *, lr: {"y": [x * lr]}, lambda f, k: f(singe.tensor(X), lr=k)),
        (lambda b: Batch(b.x * b.weight, b.weight), lambda f, k: f(Batch(singe.tensor(X), k))),
        (lambda x, n: x + singe.random.normal((2,)) * n, lambda f, k: f(X * k, int("1000"))),
    ],
    ids=["array", "captured", "parameter", "tracked", "keyword", "dataclass", "random"],
)
def test_a_repeated_call_takes_the_fast_path(function, call, general_calls):
    compiled = singe.jit(function)
    singe.seed(0)
    found = [repr(call(compiled, float(k))) for k in range(5)]
    assert len(general_calls) == 2
    singe.seed(0)
    assert found == [repr(call(singe.jit(function), float(k))) for k in range(5)]


def test_a_few_kinds_of_call_may_take_turns(general_calls):
    compiled = singe.jit(lambda x: x.sum(), free_axes={"x": ("rows",)})
    for rows in [1, 2, 3] * 4:
        assert compiled(singe.ones(rows)).item() == rows
    assert len(general_calls) == 6


def test_what_a_function_captures_is_read_at_every_call():
    compiled, scale, model = singe.jit(lambda x: model(x) * scale), 2, LAYER
    for turn in range(12):
        if turn == 4:
            model = model.map(lambda _, p: p + 1)
        scale = 2 + (turn >= 8)
        np.testing.assert_allclose(compiled(X), model(singe.tensor(X)) * scale, rtol=1e-6)


def test_an_array_is_copied():
    compiled, values = singe.jit(lambda x: x), X.copy()
    results = [compiled(values) for _ in range(4)]
    values[:] = 0
    assert all(y.tolist() == X.tolist() for y in results)


def test_donation_spares_what_it_spares_on_the_general_path():
    class Holder(nn.Module):
        def __init__(self, part):
            self.part = part

    compiled = singe.jit(lambda a, b, layer: layer(a + b), donate=("a", "b", "layer"))
    for _ in range(3):
        compiled(singe.ones(2), singe.ones(2), LAYER.to("cpu"))
    twice, tensor, layer = singe.ones(2), Holder(singe.ones(2)), Holder(LAYER.to("cpu"))
    expected = compiled(twice, twice, LAYER.to("cpu")).tolist()
    assert compiled(tensor.part, singe.ones(2), LAYER.to("cpu")).tolist() == expected
    assert compiled(singe.ones(2), singe.ones(2), layer.part).tolist() == expected
    assert layer.part(tensor.part * 2).tolist() == pytest.approx(expected)
