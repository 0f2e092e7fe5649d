"""One table of ops, on every device, compiled and not: values, and first and second derivatives."""

import math
import operator

import numpy as np
import pytest
import torch
from support.cases import Case
from support.gradients import assert_gradients, derivative_of

import singe
from singe import nn


def same(name, function, *shapes, **options):
    """An expression that means the same for tensors and for arrays."""
    return Case(name, function, function, shapes, **options)


def named(name, *shapes, **options):
    return Case(name, getattr(singe, name), getattr(np, name), shapes, **options)


def like_torch(name, op, reference, *shapes):
    return Case(name, op, lambda *xs: reference(*map(torch.from_numpy, xs)).numpy(), shapes)


def conv(name, *shapes, **options):
    return like_torch(
        f"conv2d-{name}",
        lambda *xs: nn.conv2d(*xs, **options),
        lambda *xs: torch.nn.functional.conv2d(*xs, **options),
        *shapes,
    )


CASES = [
    *(named(name, (3, 7)) for name in ["negative", "abs", "exp", "expm1", "sin", "cos", "tanh"]),
    *(named(name, (19,), low=0.1) for name in ["log", "sqrt"]),
    Case("erf", singe.erf, np.vectorize(math.erf, otypes="f"), [(21,)]),
    *(named(name, (4, 1), (3,)) for name in ["add", "subtract", "multiply", "maximum", "minimum"]),
    *(
        named(name, (2, 5), (5,), low=0.3)
        for name in ["divide", "pow", "remainder", "floor_divide"]
    ),
    *(named(name, (5,), (2, 1), smooth=False) for name in ["less", "greater_equal", "not_equal"]),
    same("scalars", lambda x: 1 - 2 / (x**2 + 3) * 2**x, (6,)),
    same("zero-dimensional", operator.mul, (), ()),
    Case("clip", lambda x: singe.clip(x, -1, 0.5), lambda x: np.clip(x, -1, 0.5), [(20,)]),
    Case(
        "where",
        lambda a, b: singe.where(a > 0, a, b),
        lambda a, b: np.where(a > 0, a, b),
        [(3, 4), (4,)],
    ),
    same("reshape-transposed", lambda x: x.T.reshape(4, -1) * 2, (4, 6)),
    same("slice", lambda x: x[1:, None, ::-2] + x[-1, ..., :3], (4, 5)),
    same("slice-empty", lambda x: x[3:1], (4, 5)),
    Case(
        "permute",
        lambda x: singe.permute_dims(x, (2, 0, 1)),
        lambda x: x.transpose(2, 0, 1),
        [(2, 3, 4)],
    ),
    Case(
        "broadcast",
        lambda x: singe.broadcast_to(x, (2, 3, 4)),
        lambda x: np.broadcast_to(x, (2, 3, 4)),
        [(3, 1)],
    ),
    Case(
        "concat",
        lambda *xs: singe.concat(xs, axis=1),
        lambda *xs: np.concat(xs, 1),
        [(2, 3), (2, 0), (2, 5)],
    ),
    same("sum", lambda x: x.sum(), (5, 7)),
    same("sum-columns", lambda x: x.sum(axis=(0, 2), keepdims=True), (3, 4, 5)),
    same("sum-empty", lambda x: x.sum(axis=0), (0, 3)),
    same("mean", lambda x: x.mean(axis=-1), (3, 19)),
    same("max", lambda x: x.max(axis=0), (5, 9)),
    same("min", lambda x: x.min(axis=1), (2, 21)),
    same("argmax", lambda x: x.argmax(axis=1), (4, 11), smooth=False),
    same("any-all", lambda x: (x > 1).any(axis=0) ^ (x > -1).all(axis=0), (3, 9), smooth=False),
    same("matmul", operator.matmul, (5, 3), (3, 9)),
    same("matmul-batches", operator.matmul, (2, 1, 3, 4), (3, 4, 2)),
    same("matmul-vectors", lambda v, m: v @ m @ v, (3,), (3, 3)),
    same("matmul-transposed", lambda a, b: (a.mT @ b.mT).mT, (3, 5), (4, 3)),
    same("matmul-empty", operator.matmul, (2, 0), (0, 3)),
    like_torch("relu", nn.relu, torch.relu, (23,)),
    like_torch("gelu", nn.gelu, torch.nn.functional.gelu, (23,)),
    like_torch("gelu-tanh", nn.GELU("tanh"), torch.nn.GELU("tanh"), (23,)),
    like_torch("softmax", lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), (5, 3)),
    like_torch("log_softmax", nn.log_softmax, lambda x: x.log_softmax(-1), (3, 19)),
    like_torch("mse_loss", nn.mse_loss, torch.nn.functional.mse_loss, (3, 2), (3, 2)),
    like_torch(
        "cross_entropy",
        lambda x: nn.cross_entropy(x, singe.tensor([2, -100, 0, 4])),
        lambda x: torch.nn.functional.cross_entropy(x, torch.tensor([2, -100, 0, 4])),
        (4, 5),
    ),
    like_torch(
        "batch_norm",
        lambda x: nn.BatchNorm2d(3, affine=False, track_running_stats=False)(x),
        torch.nn.BatchNorm2d(3, affine=False, track_running_stats=False),
        (2, 3, 2, 3),
    ),
    conv("plain", (2, 2, 4, 5), (3, 2, 3, 2), (3,)),
    conv("strided", (1, 2, 7, 6), (2, 2, 3, 2), stride=(2, 3), padding=(1, 2)),
    conv("dilated", (1, 1, 8, 5), (2, 1, 2, 3), stride=(2, 1), padding=(0, 3), dilation=(2, 3)),
    conv("grouped", (2, 4, 3, 3), (6, 2, 2, 2), groups=2),
    conv("depthwise", (1, 3, 4, 4), (3, 1, 3, 3), groups=3, padding="same"),
]
SMOOTH = [case for case in CASES if case.smooth]


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, mode):
    arrays = case.arrays(np.random.default_rng(0))
    result = mode.run(case.op, *map(singe.tensor, arrays))
    expected = np.asarray(case.reference(*arrays))
    assert result.device == mode.device
    np.testing.assert_allclose(result.numpy(), expected, rtol=1e-5, atol=2e-6, strict=True)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_gradients(case, mode):
    rng = np.random.default_rng(1)
    assert_gradients(case.op, case.arrays(rng), rng, mode.wrap)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_second_derivatives(case):
    rng = np.random.default_rng(2)
    assert_gradients(derivative_of(case.op, rng), case.arrays(rng), rng)
