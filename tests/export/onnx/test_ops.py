"""The tables of ops and layers through ONNX Runtime, and the values at which ONNX differs."""

import itertools
import warnings
import zlib

import numpy as np
import pytest
from export.onnx.exported import normal
from nn import test_free_axes as free
from nn.test_layers import BATCHED, LAYERS
from tensor.ops.op_table import CASES
from tensor.ops.test_ops import TYPES, tensors, with_special_values

import singe
from singe import nn
from singe.core.ops import Window
from singe.tensor.ops import windows

FIXED = {"xs": ()}
FLOATS = [np.nan, -np.inf, np.inf, 0.0, -0.0, 1e-30, -1e-8, 1e-4, 0.1, 1, -1, 2.5, -7, 3e9, -1e30]
INTS = [-(2**53) - 1, -(2**31) - 5, -70, -7, -1, 0, 1, 2, 7, 31, 33, 64, 2**24 + 1, 2**53 + 1]


@pytest.mark.parametrize("case", [case for case in CASES if case.shapes], ids=str)
def test_op(exported, case):
    def op(*xs):
        return case.op(*xs), xs[0]  # an empty list of results would be refused

    rng = np.random.default_rng(0)
    arrays = case.arrays(rng)
    graph = exported(op, *tensors(arrays), free_axes=FIXED)
    graph.assert_matches(*tensors(arrays), rtol=1e-5, atol=2e-6)
    if case.special and case.kinds[0] == "f" and "MaxPool" not in graph.ops:
        special = [with_special_values(array, rng) for array in arrays]
        graph.assert_matches(*tensors(special), rtol=1e-5, atol=2e-6)

    # The rows take turns at the other types and at empty operands.
    types = [t for kind in case.kinds for t in TYPES[kind] if case.one_op or not t.is_half]
    variants = [(dtype, None) for dtype in types] + [(None, shapes) for shapes in case.edges]
    dtype, shapes = variants[zlib.crc32(case.name.encode()) % len(variants)]
    xs = tensors(case.arrays(rng, dtype, shapes))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*has no float64")
        graph = exported(op, *xs, free_axes=FIXED)
    rtol = singe.finfo(dtype).eps + 1e-5 if dtype and dtype.is_half else 1e-5
    graph.assert_matches(*xs, rtol=rtol, atol=2e-6)


@pytest.mark.parametrize("name", LAYERS)
def test_layer(exported, name):
    make, shape = LAYERS[name]
    is_batched = name in BATCHED
    graph = exported(make(nn), normal(*shape), free_axes=None if is_batched else {"input": ()})
    graph.assert_matches(normal(shape[0] + is_batched, *shape[1:]))


@pytest.mark.parametrize(
    "name",
    [
        "conv3d",
        "max_pool3d",
        "adaptive-indices",
        "unpool",
        "bicubic",
        "antialiased",
        "grid_sample",
        "grid_sample-reflected",
        "ctc_loss",
    ],
)
def test_layer_with_free_sizes(exported, name):
    make, *shapes = free.CASES[name]
    function = make()
    axes = {
        x: [n if type(n) is str else None for n in s] for x, s in zip("xy", shapes, strict=False)
    }
    inputs = [[normal(*(point.get(n, n) for n in s)) for s in shapes] for point in free.POINTS]
    model = (lambda x: function(x)) if len(shapes) == 1 else (lambda x, y: function(x, y))
    graph = exported(model, *inputs[1], free_axes=axes)
    for xs in inputs:
        graph.assert_matches(*xs)


@pytest.mark.parametrize(
    ("make", "ops"),
    [
        (lambda: nn.Conv2d(4, 4, 3, groups=2), ["Conv"]),
        (lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), ["ConvTranspose"]),
        (lambda: nn.MaxPool2d(3, 2, 1), ["MaxPool"]),
        (lambda: nn.AvgPool2d(3, 2, 1), ["AveragePool"]),
        (lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False), ["AveragePool", "Mul", "Div"]),
        (lambda: nn.AdaptiveAvgPool2d(1), ["GlobalAveragePool"]),
        (lambda: nn.BatchNorm2d(4), ["BatchNormalization"]),
        (lambda: nn.LayerNorm((6, 6)), ["LayerNormalization"]),
        (lambda: nn.Linear(6, 3), ["MatMul", "Add"]),
        (lambda: nn.Softmax(1), ["Softmax"]),
        (lambda: nn.LogSoftmax(-1), ["LogSoftmax"]),
        (lambda: nn.LeakyReLU(0.2), ["LeakyRelu"]),
        (lambda: nn.ReLU6(), ["Clip"]),
        (lambda: nn.SiLU(), ["Sigmoid", "Mul"]),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, list) else "",
)
def test_a_layer_becomes_onnx_own_op(exported, make, ops):
    graph = exported(make(), normal(2, 4, 6, 6))
    assert [node.op_type for node in graph.graph.node] == ops
    graph.assert_matches(normal(3, 4, 6, 6) * 4)


def test_a_max_pools_indices_hold_for_nan_and_a_window_of_minus_infinity(exported):
    x = singe.tensor([[[-np.inf, -np.inf, -np.inf, 1, 2, 3, np.nan, 4]]])
    graph = exported(lambda x: nn.max_pool1d(x, 3, 2, 1, return_indices=True)[1], x)
    assert graph(x)[0].tolist() == [[[0, 3, 5, 6]]]


def test_near_misses_are_not_fused(exported):
    def model(x, y):
        centred = x - x.mean(-1, keepdims=True)
        weights = (x - x.max(-1, keepdims=True)).exp()
        padded = windows.unfold(x, (3,), Window((1,), ((1, 1),), (1,)))
        return [
            weights / weights.sum(0, keepdims=True),
            centred * (1 / ((y * y).mean(-1, keepdims=True) + 1e-5).sqrt()),
            nn.layer_norm(x, 4, bias=singe.arange(4.0)) * singe.arange(4.0),
            y * (0.5 + 0.5 * singe.erf(x * 0.5**0.5)),
            singe.where(x > 0, y, x * 0.1),
            x.sum(1) / 4,
            padded.max(-1),
        ]

    graph = exported(model, normal(2, 3, 4), normal(2, 3, 4))
    graph.assert_matches(normal(5, 3, 4), normal(5, 3, 4, seed=1))


def pairs(dtype):
    low, high = dtype.limits
    values = FLOATS if dtype.is_float else [n for n in [low, *INTS, high] if low <= n <= high]
    columns = zip(*itertools.product(values, values), strict=True)
    return [singe.tensor(np.array(column, dtype.numpy), dtype) for column in columns]


@pytest.mark.parametrize("dtype", [*TYPES["i"], singe.float32, singe.float64], ids=str)
def test_awkward_values(exported, dtype):
    def model(a, b):
        both = singe.stack([a, b], axis=1)
        shared = [a // b, a % b, singe.maximum(a, b), both.min(1), both.argmax(1)]
        shared += [singe.argsort(a), singe.argsort(both, descending=True)]
        shared += [a.astype(other) for other in (*TYPES["i"], singe.bool)]
        if dtype.is_int:
            return [*shared, a << b, a >> b, a // 7, a % 7, -a, both.sum(1), both.prod(1)]
        exact = [singe.expm1(a), singe.log1p(a), singe.signbit(a), nn.relu(a), nn.relu6(a)]
        return [*shared, *exact, singe.hypot(a, b), singe.copysign(a, b)]

    a, b = pairs(dtype)
    graph = exported(model, a, b, free_axes={"a": (), "b": ()})
    graph.assert_matches(a, b, rtol=1e-6 if dtype is singe.float32 else 1e-14, atol=0)


def test_gradients_export_too(exported):
    """They hold the primitives that no forward pass has: fold, strided place, weight gradients."""
    weight = normal(4, 2, 2, 3)

    def model(x):
        x, w = x.require_grad(), weight.require_grad()
        y = nn.conv2d(x[:, :, ::-2], w, None, (1, 2), (1, 2), (2, 1), 2)
        grads = (nn.avg_pool2d(y, 3, 2, 1) ** 2).sum().backward()
        return grads[x], grads[w]

    exported(model, normal(2, 4, 9, 7)).assert_matches(normal(3, 4, 9, 7))


def test_the_last_of_repeated_indices_wins(exported):
    index = singe.tensor([2, 0, 2, -1, 0])
    graph = exported(lambda x: singe.zeros((len(x), 4)).at[:, index].set(x), normal(2, 5))
    graph.assert_matches(normal(3, 5))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: nn.pad(x, (-3, 4, 2, -2), "reflect"),
        lambda x: nn.pad(x, (-6, 3, 1, -3), "replicate"),
        lambda x: nn.pad(x, (-2, 3, 1, -1), "circular"),
        lambda x: nn.interpolate(x, scale_factor=(1.3, 2.1)),
        lambda x: nn.interpolate(x, (41, 107), mode="nearest-exact"),
        lambda x: nn.interpolate(x[..., :1], scale_factor=(1.7, 2.5), mode="bilinear"),
        lambda x: nn.conv_transpose2d(x, normal(2, 3, 2, 2), normal(3), 1, 1, (2, 0), 1, 3),
        lambda x: (x * 1e30).std((1, 2)) * 1e-30,
    ],
)
def test_arguments_at_their_edges(exported, function):
    exported(function, normal(2, 2, 3, 5)).assert_matches(normal(4, 2, 3, 5))
