"""A call is first compared with the one before it. No difference may slip through that."""

import numpy as np
import pytest

import singe
from singe import nn, optim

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
        ("layer", "layer.valid()"),
        ("layer", "layer.map(lambda _, p: p + 1)"),
    ],
)
def test_a_different_argument_is_noticed(first, second):
    names = {"singe": singe, "nn": nn, "x": singe.tensor(X), "layer": nn.Linear(2, 2)}
    compiled = singe.jit(describe)
    for text in (first, first, second, second, first):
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
