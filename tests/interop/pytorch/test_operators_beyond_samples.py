"""What PyTorch's samples leave out: bad values, extremes, random draws and packed sequences."""

import math

import numpy as np
import pytest
import torch
from support.free_axes import interpreted
from support.intercepted import assert_matches, normal, run, with_gradients
from torch import distributions
from torch.nn import functional as F
from torch.nn.utils import rnn

import singe
from singe.core.errors import SingeError, TraceError
from singe.interop.pytorch import values
from singe.interop.pytorch.errors import UnsupportedError


@pytest.fixture(autouse=True)
def _without_the_compiler(monkeypatch):
    with interpreted(monkeypatch):
        yield


TABLE = normal(4, 3)
# Each is given the indices [1, -1, 0].
REJECTED = {
    "index_select": lambda x, i: x.index_select(0, i),
    "gather": lambda x, i: x.gather(0, i[None]),
    "scatter": lambda x, i: x.scatter(0, i[None], 1.0),
    "scatter_add": lambda x, i: x.scatter_add(0, i[None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(0, i[None], x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:3]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:3]),
    "index_fill": lambda x, i: x.index_fill(0, i * 5, 1.0),
    "index": lambda x, i: x[i * 5],
    "take": lambda x, i: x.take(i * 12),
    "embedding": lambda x, i: F.embedding(i, x),
    "embedding of ints": lambda x, i: F.embedding(i, x.long()),
    "embedding_bag": lambda x, i: F.embedding_bag(i[None], x),
    "offsets": lambda x, i: F.embedding_bag(i.abs(), x, i.abs()),
    "one_hot": lambda x, i: F.one_hot(i, 3),
    "nll_loss": lambda x, i: F.nll_loss(x[:3], i),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:3], i),
    "multilabel_margin_loss": lambda x, i: F.multilabel_margin_loss(x[0], i * 3),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i.double(), x[0].sigmoid()),
    "its target": lambda x, i: F.binary_cross_entropy(x[0].sigmoid(), i.double()),
    "gaussian_nll_loss": lambda x, i: F.gaussian_nll_loss(x[0], x[1], i.double()),
    "max_unpool": lambda x, i: F.max_unpool1d(x[:1], i[None], 2),
    "masked_scatter": lambda x, i: x.masked_scatter(i != 0, x[0]),
    "repeat_interleave": lambda x, i: x.repeat_interleave(i + 1, 1, output_size=4),
    "floor_divide": lambda x, i: 7 // i,
    "remainder": lambda x, i: i % 0,
    "fmod": lambda x, i: i.fmod(i),
    "div": lambda x, i: i.div(i, rounding_mode="trunc"),
    "multinomial": lambda x, i: i.double().multinomial(1),
    "bernoulli": lambda x, i: i.double().bernoulli(),
    "normal": lambda x, i: torch.normal(x[0], i.double()),
    "poisson": lambda x, i: torch.poisson(i.double()),
}


@pytest.mark.parametrize("compiles", [False, True], ids=["uncompiled", "compiled"])
@pytest.mark.parametrize("name", REJECTED)
def test_values_that_pytorch_rejects_give_no_number(name, compiles):
    args = TABLE, torch.tensor([1, -1, 0])
    with pytest.raises((RuntimeError, IndexError, ValueError)):
        REJECTED[name](*args)

    def function(*args):
        return run(REJECTED[name], *args)

    with pytest.raises(SingeError) as caught:
        (singe.jit(function) if compiles else function)(*map(values.copy_from_torch, args))
    assert not isinstance(caught.value, UnsupportedError | TraceError)


SPREAD = torch.logspace(-12, 6, 145, dtype=torch.float64) * 1.001
LINE = torch.cat([SPREAD, -SPREAD[:112], normal(50) * 4])
UNIT = torch.cat([SPREAD[SPREAD < 1], 1 - SPREAD[SPREAD < 1]])
EDGES = torch.tensor([0.0, -0.0, 1, -1, 2, -2, math.inf, math.nan], dtype=torch.float64)
SPECIAL = {
    "lgamma": (torch.lgamma, LINE),
    "digamma": (torch.digamma, LINE),
    "polygamma": (lambda x: torch.polygamma(3, x), LINE[LINE.round() != LINE]),
    "erfc": (torch.erfc, LINE),
    "erfcx": (torch.special.erfcx, LINE[LINE.abs() < 20]),
    "log_ndtr": (torch.special.log_ndtr, LINE[LINE.abs() < 1000]),
    "erfinv": (torch.erfinv, torch.cat([UNIT, -UNIT])),
    "ndtri": (torch.special.ndtri, torch.cat([UNIT, SPREAD[SPREAD < 1] ** 20])),
}


@pytest.mark.parametrize("name", SPECIAL)
def test_special_functions_are_accurate_over_their_range(name):
    function, x = SPECIAL[name]
    is_rounded = name in ("lgamma", "digamma")  # absolutely, near their zeros
    found = run(function, x).numpy()
    np.testing.assert_allclose(found, function(x), rtol=1e-11, atol=1e-13 * is_rounded)
    assert_matches(function, [x[(x.abs() > 1e-3) & (x.abs() < 20)]])
    if name != "polygamma":
        assert_matches(function, [EDGES], gradients=False)


def sampled(kind, *parameters):
    given = [torch.tensor(x, dtype=torch.float64) for x in parameters]
    return lambda n: kind(*(x.clone() for x in given)).sample([n])


def filled(method, *parameters):
    return lambda n: getattr(torch.empty(n, dtype=torch.float64), method)(*parameters)


D = distributions
SAMPLERS = {
    "normal": sampled(D.Normal, 1.0, 2.0),
    "uniform": sampled(D.Uniform, -1.0, 3.0),
    "exponential": sampled(D.Exponential, 2.0),
    "laplace": sampled(D.Laplace, 1.0, 2.0),
    "gumbel": sampled(D.Gumbel, 1.0, 2.0),
    "cauchy": sampled(D.Cauchy, 1.0, 2.0),
    "log-normal": sampled(D.LogNormal, 0.5, 0.5),
    "bernoulli": sampled(D.Bernoulli, 0.3),
    "categorical": sampled(D.Categorical, [0.2, 0.0, 0.5, 0.3]),
    "geometric": sampled(D.Geometric, 0.3),
    "gamma": sampled(D.Gamma, [0.05, 0.7, 1.0, 40.0], 2.0),
    "beta": sampled(D.Beta, 0.5, 3.0),
    "dirichlet": sampled(D.Dirichlet, [0.3, 1.0, 4.0]),
    "student": sampled(D.StudentT, 4.0),
    "poisson": sampled(D.Poisson, [0.0, 0.4, 9.9, 10.0, 300.0]),
    "negative binomial": sampled(D.NegativeBinomial, 3.0, 0.4),
    "log_normal_": filled("log_normal_", 0.5, 0.7),
    "geometric_": filled("geometric_", 0.2),
    "random_": filled("random_", -2, 5),
    "random_ from 0": filled("random_", 4),
    "without replacement": lambda n: TABLE[:, 0].exp().expand(n, 4).multinomial(3),
    "rrelu": lambda n: F.rrelu(TABLE[0].expand(n, 3), training=True),
    "gumbel_softmax": lambda n: F.gumbel_softmax(TABLE[0].expand(n, 3), 0.5),
    "alpha_dropout": lambda n: F.alpha_dropout(TABLE[0].expand(n, 3), 0.3, True).float(),
    "dropout1d": lambda n: F.dropout1d(torch.ones(n, 2, 3), 0.25).sum(2),
}


@pytest.mark.parametrize("name", SAMPLERS)
def test_draws_have_pytorchs_distribution(name):
    """Kolmogorov and Smirnov's test on each column, with a chance of 1e-6 of failing by luck."""
    count, draw = 20_000, SAMPLERS[name]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = draw(count).numpy()
    found = singe.jit(lambda: run(lambda: draw(count)))().numpy()
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    for ours, theirs in zip(
        *(np.sort(x.reshape(count, -1).T) for x in (found, expected)), strict=True
    ):
        points = np.concatenate([ours, theirs])
        gaps = ours.searchsorted(points, "right") - theirs.searchsorted(points, "right")
        assert abs(gaps).max() / count < math.sqrt(math.log(2e6) / count)


def test_draws_have_pytorchs_gradients():
    """PyTorch's are approximations, to about three digits."""
    a = torch.tensor([0.2, 1.0, 3.0, 50.0], dtype=torch.float64)
    shape = values.copy_from_torch(a).require_grad()
    x = run(lambda a: D.Gamma(a, 1.0).rsample(), shape)
    wanted = torch._standard_gamma_grad(a, torch.tensor(x.numpy()))
    np.testing.assert_allclose(singe.grad(x.sum(), shape), wanted, rtol=2e-3)
    x = run(lambda a: D.Beta(a, 2.0).rsample(), shape)
    shares = torch.tensor(x.numpy())
    wanted = torch._dirichlet_grad(shares, a, a + 2) * (1 - shares)
    np.testing.assert_allclose(singe.grad(x.sum(), shape), wanted, rtol=2e-3)


@pytest.mark.parametrize("kind", ["lstm", "gru", "rnn_tanh"])
def test_packed_sequences_compile_when_their_lengths_are_known(kind):
    gates = {"lstm": 4, "gru": 3, "rnn_tanh": 1}[kind]
    weights = [normal(2, gates * 2, 3), normal(2, gates * 2, 2)]

    def function(x, state, inner, recurrent):
        packed = rnn.pack_padded_sequence(x, [2, 4, 1], batch_first=True, enforce_sorted=False)
        params = [inner[0], recurrent[0], inner[1], recurrent[1]]
        state = (state, -state) if kind == "lstm" else state
        y, *last = getattr(torch, kind)(*packed[:2], state, params, False, 1, 0.0, False, True)
        return rnn.pad_packed_sequence(packed._replace(data=y), True, 9.0, 5), last

    tensors = [normal(3, 5, 3), normal(2, 3, 2), *weights]
    assert_matches(function, tensors)
    assert_matches(function, tensors, singe.jit(with_gradients(function)))


def instance_norm(x):
    mean, variance = torch.zeros(3).double(), torch.ones(3).double()
    y = F.instance_norm(x, mean, variance, x[0, :, 0], x[1, :, 0])
    return y, mean, variance, F.instance_norm(x, mean, variance, use_input_stats=False)


def cells(x):
    h, weights = x[0, :, :2], x.flatten(0, 1).repeat(2, 1)[:, :2]
    inner, recurrent = weights[:8], weights[4:]
    return (
        torch.lstm_cell(h, (h, -h), inner, recurrent, inner[:, 0], recurrent[:, 1]),
        torch.gru_cell(h, -h, inner[:6], recurrent[:6]),
        torch.rnn_relu_cell(h, -h, inner[:2], recurrent[:2]),
    )


def grouped(x):
    ends = (x[0, 0, :2].detach() * 0).int() + torch.tensor([1, 3], dtype=torch.int32)
    x = (x * 4).round().detach() + (x - x.detach())  # whole numbers, exact in float32
    return torch._grouped_mm(x[0].float(), x.mT[:, :, [0, 1, 2, 0]].float().contiguous(), ends)


# Each takes [2, 3, 4].
OTHERS = {
    "instance_norm": instance_norm,
    "cells": cells,
    "grouped_mm": grouped,
    "weight_norm": lambda x: torch._weight_norm(x, x[:, :1, :1].exp(), 0),
    "floats wrap around in uint8": lambda x: (x.detach() * 300).byte(),
    "margin of one item": lambda x: F.multilabel_margin_loss(
        x[0, 0], torch.tensor([2, 0, -1, 0]), reduction="none"
    ),
    "labels after the last": lambda x: F.multilabel_margin_loss(
        x[0], torch.tensor([[2, -1, 1, 3], [-1, 0, 0, 0], [3, 3, 1, 0]])
    ),
    "conv_tbc": lambda x: torch.conv_tbc(x, x.mT, x[0, :, 0], 1),
    "output_size": lambda x: x.repeat_interleave((x[0, 0] * 0 + 2).long(), 2, output_size=8),
    "scale factors": lambda x: torch.ops.aten.upsample_bilinear2d(
        x[None], [4, 6], False, 1.6, None
    ),
    "running extremes of ties": lambda x: (x.round().cummax(2), x.round().cummin(1)),
    "product of zeros": lambda x: x.scatter_reduce(2, (x > 0).long(), x.round(), "prod"),
    "bag of ties": lambda x: F.embedding_bag(torch.tensor([[2, 0, 1]]), x[0].round(), mode="max"),
    "masked logcumsumexp": lambda x: x.masked_fill(x < -1, -math.inf).flip(2).logcumsumexp(2),
    "saturated binary_cross_entropy": lambda x: F.binary_cross_entropy(
        (x * 50).sigmoid(), x.detach().cos().round().abs()
    ),
    "kinks": lambda x: [
        f(x.round())
        for f in (
            *(F.relu, F.relu6, F.leaky_relu, F.elu, F.selu, F.celu, F.hardtanh, F.logsigmoid),
            *(F.softplus, torch.abs, lambda x: F.hardswish(3 * x), lambda x: F.hardsigmoid(3 * x)),
            *(lambda x: x.clamp(0, 1), lambda x: x.clamp_min(0), lambda x: F.threshold(x, 0, 2)),
            *(lambda x: F.prelu(x, x[0, :, 0] + 3), lambda x: F.softshrink(x, 1), torch.max),
            *(lambda x: F.smooth_l1_loss(x, x.flip(0)), lambda x: F.l1_loss(x, x.flip(0))),
            *(lambda x: F.normalize(x * 0), lambda x: torch.cdist(x, x), lambda x: x.xlogy(x * x)),
            *(lambda x: F.cosine_similarity(x * 0, x), lambda x: F.pairwise_distance(x, x)),
        )
    ],
}


@pytest.mark.parametrize("name", OTHERS)
def test_matches_pytorch_compiled_and_not(name):
    function = OTHERS[name]
    for ours in (with_gradients(function), singe.jit(with_gradients(function))):
        assert_matches(function, [normal(2, 3, 4)], ours)
