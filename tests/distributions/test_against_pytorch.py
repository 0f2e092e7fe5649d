"""Values and gradients. In float32 too, the reference is PyTorch's float64."""

import functools
import zlib

import numpy as np
import pytest
import torch
from distributions.table import BY_NAME, FACTORS, MATRICES, ROWS, STANDARD, VECTORS
from support.modes import MODES

import singe
from singe import distributions as D

PROPERTIES = ["mean", "mode", "variance", "stddev", "probs", "logits"]
PROPERTIES += ["covariance_matrix", "precision_matrix", "scale_tril"]
TYPES = [singe.float32, singe.float64]
UNCOMPILED = [mode for mode in MODES if not mode.compiled]


def quantities(d, values, chances):
    calls = {
        "log_prob": lambda: d.log_prob(values),
        "cdf": lambda: d.cdf(values),
        "icdf": lambda: d.icdf(chances),
        "entropy": d.entropy,
        "enumerate_support": d.enumerate_support,
        **{name: functools.partial(getattr, d, name) for name in PROPERTIES if name in dir(d)},
    }
    found = {}
    for name, call in calls.items():
        try:
            found[name] = call()
        except NotImplementedError:
            continue
    return found


def weights(y):
    return np.cos(np.arange(1, np.prod(y.shape) + 1)).reshape(y.shape)


def in_pytorch(function, arrays):
    """Each result, and by (result, operand) each gradient that PyTorch has."""
    xs = [torch.tensor(x, requires_grad=True) for x in arrays]
    results = function(torch.distributions, *xs)
    found = {name: y.detach().numpy() for name, y in results.items()}
    for name, y in results.items():
        for n, x in enumerate(xs if y.requires_grad else ()):
            try:
                (grad,) = torch.autograd.grad(
                    y, x, torch.tensor(weights(y)), True, False, True, True
                )
            except NotImplementedError:
                continue
            if grad is not None:
                found[name, n] = grad.numpy()
    return found


def in_singe(function, keys, *xs):
    xs = [x.require_grad() for x in xs]
    found = function(D, *xs)
    grads = {
        name: y.backward(singe.tensor(weights(y), y.dtype))
        for name, y in found.items()
        if y.tracked
    }
    for name, n in (key for key in keys if type(key) is tuple):
        is_used = name in grads and xs[n] in grads[name]
        found[name, n] = grads[name][xs[n]] if is_used else singe.zeros_like(xs[n])
    return found


def assert_as_in_pytorch(function, columns, dtype, modes):
    arrays = [np.array(x, dtype.numpy).astype(np.float64) for x in columns]
    wanted = in_pytorch(function, arrays)
    for mode in modes:
        xs = [singe.tensor(x, dtype, mode.device) for x in arrays]
        singe.set_default_device(mode.device)
        found = mode.run(functools.partial(in_singe, function, list(wanted)), *xs)
        assert found.keys() >= wanted.keys()
        for key, y in wanted.items():
            assert found[key].shape == y.shape, key
            assert found[key].dtype is (dtype if y.dtype.kind == "f" else singe.int64), key
            # PyTorch's own float64 loses 1e-8 where terms of 1e7 cancel.
            rtol, atol = (2e-5, 2e-6) if dtype is singe.float32 else (1e-8, 1e-9)
            # Its gradient is NaN at some points that a formula sets apart, where singe's is finite.
            is_known = ~np.isnan(y) | (type(key) is str)
            np.testing.assert_allclose(
                found[key].numpy()[is_known], y[is_known], rtol, atol, err_msg=f"{key} on {mode}"
            )


def modes_for(name, dtype):
    """The rows take turns at the type that is compiled."""
    return MODES if TYPES[zlib.crc32(name.encode()) % 2] is dtype else UNCOMPILED


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("row", ROWS, ids=str)
def test_every_quantity(row, dtype):
    def function(package, chances, values, *parameters):
        d = row.make(package, *parameters)
        return quantities(d, values.detach() if d.support.is_discrete else values, chances)

    rank = np.ndim(row.values)
    chances = np.array([1e-6, 0.4, 0.99]).reshape(3, *[1] * max(rank, 2))
    columns = [chances, row.values, *row.parameters]
    assert_as_in_pytorch(function, columns, dtype, modes_for(row.name, dtype))


@pytest.mark.parametrize("row", ROWS, ids=str)
def test_shapes_and_types(row):
    def describe(package, tensor):
        d = row.make(package, *(tensor(np.array(x, np.float32)) for x in row.parameters))
        facts = []
        for each in (d, d.expand((2, *d.batch_shape))):
            x = each.sample((5,))
            assert each.support.check(x).all()
            shapes = each.batch_shape, each.event_shape, x.shape, each.log_prob(x).shape
            flags = each.has_rsample, each.has_enumerate_support, each.support.is_discrete
            facts.append([*map(tuple, shapes), x.numpy().dtype, *flags, each.support.event_dim])
        return facts

    assert describe(D, singe.tensor) == describe(torch.distributions, torch.tensor)


P = {
    "Normal": [[0, 3, -1e3], [1, 1e-3, 50]],
    "Uniform": [[0.1, -1, 0.5], [0.7, 0.5, 3]],
    "Gamma": [[1e-3, 2, 1e4], [1, 0.1, 50]],
    "Beta": [[1e-3, 2, 1e4], [0.5, 3, 1e4]],
    "Poisson": [[1e-3, 2, 1e6]],
    "Bernoulli-probs": [[1e-5, 0.5, 0.9]],
    "Bernoulli-logits": [[-30, 0, 8]],
    "Categorical-probs": [[[1, 2, 3], [5, 1e-3, 1], [1, 1, 1]]],
    "Categorical-logits": [[[-30, 0, 30], [1, 2, 0], [0, 0, 0]]],
    "Independent": [VECTORS[:3, 0], [1, 2, 0.5]],
    "MultivariateNormal-covariance_matrix": [VECTORS[:3, 0], MATRICES[1]],
    "MultivariateNormal-scale_tril": [VECTORS[:3, 1], FACTORS[[0, 1, 0]]],
    "exp": STANDARD,
}


@pytest.mark.parametrize("dtype", TYPES, ids=str)
@pytest.mark.parametrize("first", P)
def test_divergences(first, dtype):
    """Each p meets each q, and the pairs with a formula are PyTorch's."""
    others = [[np.array(x)[:, None] if np.ndim(x) == 1 else x for x in P[name]] for name in P]
    others[list(P).index("Independent")][1] = [2, 1, 1]

    def function(package, *xs):
        remaining = iter(xs)
        p, *qs = (
            BY_NAME[name].make(package, *(next(remaining) for _ in P[name])) for name in [first, *P]
        )
        found = {}
        for name, q in zip(P, qs, strict=True):
            try:
                # Some of PyTorch's formulas don't broadcast.
                shape = np.broadcast_shapes(p.batch_shape, q.batch_shape)
                pair = (p, q) if package is D else (p.expand(shape), q.expand(shape))
                found[name] = package.kl_divergence(*pair)
            except NotImplementedError:
                continue
        names.add(tuple(found))
        return found

    names = set()
    own = [np.roll(x, 1, 0) if np.ndim(x) < 2 or "Multi" not in first else x for x in P[first]]
    columns = [*own, *(x for parameters in others for x in parameters)]
    is_compiled = first in ("Gamma", "Bernoulli-logits", "MultivariateNormal-covariance_matrix")
    modes = modes_for(first, dtype) if is_compiled else UNCOMPILED
    assert_as_in_pytorch(function, columns, dtype, modes)
    assert len(names) == 1


@pytest.mark.parametrize("dtype", TYPES, ids=str)
def test_probabilities_of_0_and_1_are_held_as_pytorch_holds_them(dtype):
    def found(package, tensor):
        coins, die = package.Bernoulli(tensor([0, 1])), package.Categorical(tensor([0, 1, 0]))
        count, values = package.NegativeBinomial(3.0, tensor([0])), tensor([[0], [1]])
        results = [
            *(d.log_prob(values) for d in (coins, die, count)),
            *(x for d in (coins, die) for x in (d.entropy(), d.logits, d.mode)),
            package.kl_divergence(coins, package.Bernoulli(tensor([1, 1]))),
            package.kl_divergence(die, package.Categorical(tensor([[1, 1, 0], [1, 0, 1]]))),
        ]
        return np.concatenate([x.numpy().ravel() for x in results])

    ours = found(D, lambda x: singe.tensor(x, dtype))
    theirs = found(torch.distributions, lambda x: torch.tensor(np.array(x, dtype.numpy)))
    np.testing.assert_allclose(ours, theirs, rtol=1e-6, atol=8 * singe.finfo(dtype).eps)


@pytest.mark.parametrize("mode", MODES, ids=str)
@pytest.mark.parametrize(
    ("make", "x", "root", "slope"),
    [
        (
            lambda x: D.NegativeBinomial(1.0, logits=x),
            -100,
            np.exp(-50),
            np.exp(-50) / 2,
        ),
        (lambda x: D.Gamma(x, 1e25), 4, 2e-25, 0.25e-25),
        (lambda x: D.Gamma(x, 1e-25), 4, 2e25, 0.25e25),
    ],
)
def test_a_deviation_whose_square_is_beyond_float32(mode, make, x, root, slope):
    def both(x):
        y = make(x := x.require_grad()).stddev
        return y.detach(), singe.grad(y, x)

    found = (singe.jit(both) if mode.compiled else both)(singe.tensor(float(x), device=mode.device))
    assert [y.dtype for y in found] == [singe.float32] * 2
    np.testing.assert_allclose([y.item() for y in found], [root, slope], rtol=1e-6)
