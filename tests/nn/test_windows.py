"""Pooling, resizing and transposed convolution, whose sizes and borders have many cases."""

import copy
import functools
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from support.modes import Mode
from support.twins import assert_close, assert_same_function
from torch.nn import functional

import singe
from singe import nn

UNCOMPILED = Mode("cpu", False)


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def with_ties(*shape):
    return np.round(normal(*shape)) - 3


def assert_agrees(name, arrays, *settings, mode=UNCOMPILED, **options):
    """Both libraries give the same result and gradients, or both refuse."""

    def ours(*inputs):
        return getattr(nn, name)(*inputs, *settings, **options)

    def theirs(*inputs):
        return getattr(functional, name)(*inputs, *settings, **options)

    try:
        theirs(*(torch.tensor(a, requires_grad=True) for a in arrays))
    except RuntimeError:
        with pytest.raises(singe.SingeError, match=name):
            ours(*map(singe.tensor, arrays))
    else:
        assert_same_function(ours, theirs, arrays, mode)


@pytest.mark.parametrize("ceil_mode", [False, True])
def test_pools_of_every_small_size(ceil_mode):
    for size, kernel, stride, padding in itertools.product(
        (1, 2, 5, 6), (1, 2, 3, 4), (1, 2, 3), (0, 1, 2)
    ):
        x, sliding = [with_ties(1, 2, size)], (kernel, stride, padding)
        assert_agrees("max_pool1d", x, *sliding, 1, ceil_mode)
        assert_agrees("avg_pool1d", x, *sliding, ceil_mode, True)
        assert_agrees("avg_pool1d", x, *sliding, ceil_mode, False)
        if size > 2:
            assert_agrees("max_pool1d", x, *sliding, 2, ceil_mode)


def test_adaptive_pools_of_every_small_size():
    for size, count in itertools.product(range(1, 8), repeat=2):
        for kind in ("avg", "max"):
            assert_agrees(f"adaptive_{kind}_pool1d", [with_ties(1, 2, size)], count)
            assert_agrees(f"adaptive_{kind}_pool2d", [with_ties(1, 2, 5, size)], (count, 3))


def test_the_first_of_equal_maxima_gets_the_gradient(mode):
    assert_agrees("max_pool2d", [with_ties(2, 3, 7, 9)], (3, 2), (2, 1), 1, mode=mode)
    assert_agrees("adaptive_max_pool2d", [with_ties(2, 3, 7, 9)], (3, 4), mode=mode)


@pytest.mark.parametrize(
    ("values", "maxima", "gradient"),
    [
        ([-4, -2, -2, -7], [-2, -2, -2, -2], [0, 3, 1, 0]),
        ([-math.inf] * 4, [-math.inf] * 4, [2, 1, 1, 0]),
        ([math.nan, math.nan, 5, 2], [math.nan, math.nan, math.nan, 5], [0, 3, 1, 0]),
        ([1, math.nan, 5, 2], [math.nan, math.nan, math.nan, 5], [0, 3, 1, 0]),
    ],
)
def test_padding_never_wins_a_max_pool(values, maxima, gradient, mode):
    def run(x):
        x = x.require_grad()
        y = nn.max_pool1d(x, 3, 1, 1)
        return y, singe.grad(y.sum(), x)

    y, grad = mode.run(run, singe.tensor([values], singe.float32))
    np.testing.assert_array_equal(y.numpy(), [maxima])
    assert grad.tolist() == [gradient]


def pooled(library, name, x, *settings):
    return getattr(library, name)(x, *settings, return_indices=True)


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_indices_are_pytorchs_with_ties_nans_and_infinities(rank):
    rng, compared = np.random.default_rng(rank), 0
    for _ in range(60):
        x = with_ties(2, *rng.integers(1, 7, rank).tolist())
        x[rng.random(x.shape) < rng.choice([0, 0.9])] = -math.inf
        x[rng.random(x.shape) < 0.1] = math.nan
        kernel, stride, gap = rng.integers(1, 4, (3, rank))
        sliding = [v.tolist() for v in (kernel, stride, rng.integers(kernel // 2 + 1), gap)]
        for name, *settings in [
            (f"max_pool{rank}d", *sliding, bool(rng.integers(2))),
            (f"adaptive_max_pool{rank}d", rng.integers(1, 8, rank).tolist()),
        ]:
            try:
                expected = pooled(functional, name, torch.tensor(x), *settings)
            except RuntimeError:
                continue
            compared += 1
            for a, b in zip(pooled(nn, name, singe.tensor(x), *settings), expected, strict=True):
                np.testing.assert_array_equal(a.numpy(), b.numpy(), strict=True)
    assert compared > 80


UNPOOLED = {
    "1d": ("MaxPool1d", (2,), (2, 7), None),
    "2d-overlapping": ("MaxPool2d", (3, 2, 1), (2, 3, 6, 7), (2, 3, 6, 7)),
    "3d": ("MaxPool3d", ((2, 1, 3), (2, 2, 3)), (2, 2, 5, 3, 7), (5, 3, 7)),
    "adaptive": ("AdaptiveMaxPool2d", (2,), (3, 4, 5), (4, 5)),
}


def unpooling(library, case):
    name, settings, shape, size = UNPOOLED[case]
    pool = getattr(library, name)(*settings, return_indices=True)
    unpool = getattr(library, f"MaxUnpool{name[-2:]}")(*settings)
    # PyTorch's default is the size without what the pool left over.
    return lambda x: unpool(*pool(x if size else x[..., : shape[-1] - 1]), size)


@pytest.mark.parametrize("case", UNPOOLED)
def test_unpooling_puts_the_maxima_back(case, mode):
    x = with_ties(*UNPOOLED[case][2])
    assert_same_function(unpooling(nn, case), unpooling(torch.nn, case), [x], mode)


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_checks_its_indices(index, mode):
    with pytest.raises(singe.SingeError, match=f"max_unpool1d: index {index} is out of range"):
        mode.run(nn.max_unpool1d, singe.ones((1, 2)), singe.tensor([[0, index]]), 2)


@pytest.mark.parametrize(
    ("layer", "setting"),
    [
        (nn.MaxPool2d(2), "return_indices"),
        (nn.AdaptiveMaxPool2d(2), "return_indices"),
        (nn.Upsample(2), "antialias"),
    ],
)
def test_a_layer_pickled_without_a_newer_setting_runs(layer, setting):
    old = copy.copy(layer)
    del vars(old)[setting]
    assert pickle.loads(pickle.dumps(old))(singe.ones((1, 1, 4, 4))).shape == (1, 1, 2, 2)


def test_an_infinity_stays_in_its_own_adaptive_windows():
    assert_agrees("adaptive_avg_pool1d", [np.float32([[1, math.inf, 2, 3, 4]])], 3)


def test_average_pools_add_half_precision_in_float32(mode):
    x = singe.full((1, 1, 3, 3), 30000, dtype=singe.float16)
    results = mode.run(lambda x: (nn.avg_pool2d(x, 3), nn.adaptive_avg_pool2d(x, 1)), x)
    assert [y.item() for y in results] == [30000, 30000]


@pytest.mark.parametrize(
    ("kind", "corners"),
    [("nearest", None), ("nearest-exact", None), ("linear", False), ("linear", True)],
)
def test_resizing_of_every_small_size(kind, corners):
    settings = {"mode": kind, "align_corners": corners}

    def check(size, /, **options):
        def call(library):
            return lambda x: library.interpolate(x, **settings, **options)

        assert_same_function(call(nn), call(functional), [normal(1, 2, size)], UNCOMPILED)

    for size in (1, 2, 3, 7, 14):
        for new in (1, 2, 3, 6, 7, 21, 46):
            check(size, size=new)
        for factor, recompute in itertools.product((1, 1.3, 1.7, 2, 2.5, 3), (None, True)):
            # Here PyTorch's backward pass reads other elements than its forward pass does.
            inconsistent = factor not in (1, 2) and int(size * factor) in (size, 2 * size)
            if kind != "nearest" or recompute or not inconsistent:
                check(size, scale_factor=factor, recompute_scale_factor=recompute)


def test_nearest_follows_a_factor_that_leaves_the_size_as_it_is():
    x = singe.tensor([[[1.0, 2]]]).require_grad()
    y = nn.interpolate(x, scale_factor=1.3)
    assert_close(y, functional.interpolate(torch.tensor(x.numpy()), scale_factor=1.3), 0)
    assert singe.grad(y.sum(), x).tolist() == [[[2, 0]]]


@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.uint8])
@pytest.mark.parametrize("kind", ["nearest", "nearest-exact"])
def test_nearest_picks_the_elements_that_each_of_pytorchs_kernels_does(kind, dtype):
    factors = itertools.product((2, 3, 10, 50), (0.3, 0.7, 1.1, 1.3, 2.1, 2.3, 3.3))
    cases = [(n, "scale_factor", factor) for n, factor in factors if n * factor >= 1]
    cases += [(n, "size", new) for n in (2, 6, 14, 26) for new in (22, 41, 46, 82, 94, 107)]
    # A sequence, a small image, a large one, and a volume.
    for others, (size, name, value) in itertools.product([(), (2,), (130,), (1, 2)], cases):
        x = np.indices((1, 1, size, *others))[2].astype(dtype)
        options = {name: (value, *(others if name == "size" else [1.0] * len(others)))}
        y = nn.interpolate(singe.tensor(x, getattr(singe, x.dtype.name)), mode=kind, **options)
        assert_close(y, functional.interpolate(torch.tensor(x), mode=kind, **options), 0)


@pytest.mark.parametrize("corners", [False, True])
def test_bilinear_at_fractional_factors(corners):
    factors = (0.4, 1.1), (1.05, 2.1), (3.3, 0.7)
    for shape, factor, recompute in itertools.product([(3, 2), (5, 30)], factors, (None, True)):
        settings = None, factor, "bilinear", corners, recompute
        ours, theirs = (lambda x, f=f, s=settings: f.interpolate(x, *s) for f in (nn, functional))
        assert_same_function(ours, theirs, [normal(1, 2, *shape)], UNCOMPILED)


FILTERS = [("bicubic", False), ("bicubic", True), ("bilinear", True), ("trilinear", False)]


@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(("kind", "antialias"), FILTERS)
def test_filters_at_many_sizes_and_factors(kind, antialias, corners):
    rng, rank = np.random.default_rng(0), 3 if kind == "trilinear" else 2
    for _ in range(25):
        x = normal(1, 2, *rng.choice([1, 2, 3, 8, 23], rank).tolist())
        sizes, factors = rng.choice([1, 2, 5, 8, 31], rank), rng.choice([0.3, 1, 1.1, 2.3], rank)
        scaled = (x.shape[2:] * factors).astype(int)
        for new, options in [(sizes, (sizes.tolist(), None)), (scaled, (None, factors.tolist()))]:
            # With antialias, PyTorch repeats the first row of a result that is one element wide.
            if not new.all() or (antialias and new[-1] == 1):
                continue
            settings = *options, kind, corners, None, antialias
            ours, theirs = (
                lambda x, f=f, s=settings: f.interpolate(x, *s) for f in (nn, functional)
            )
            # Where a factor keeps a size, PyTorch's backward pass disagrees with its forward pass.
            if new is scaled and any((new == x.shape[2:]) & (factors != 1)):
                assert_close(ours(singe.tensor(x)), theirs(torch.tensor(x)), 1e-5)
            else:
                assert_same_function(ours, theirs, [x], UNCOMPILED)


@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_antialiasing(kind, mode):
    ours = nn.Upsample((4, 9), mode=kind, antialias=True)
    theirs = functools.partial(functional.interpolate, size=(4, 9), mode=kind, antialias=True)
    assert_same_function(ours, theirs, [normal(2, 3, 15, 6)], mode)


def test_antialiasing_to_one_column_is_the_transpose_of_one_row():
    x, settings = normal(1, 1, 3, 2), {"mode": "bilinear", "antialias": True}
    row = functional.interpolate(torch.tensor(x).mT, (1, 5), **settings)
    assert_close(nn.interpolate(singe.tensor(x), (5, 1), **settings), row.mT, 1e-6)


def test_antialiasing_keeps_an_infinity_within_its_filter():
    x = normal(1, 1, 2, 20)
    x[..., 9] = math.inf
    y = nn.interpolate(singe.tensor(x), (2, 7), mode="bilinear", antialias=True)
    assert_close(
        y, functional.interpolate(torch.tensor(x), (2, 7), mode="bilinear", antialias=True)
    )


@pytest.mark.parametrize("values", [[1, 2, math.inf], [math.inf]], ids=str)
def test_linear_keeps_an_infinity_at_the_end(values):
    y = nn.interpolate(singe.tensor([[values]]), scale_factor=2, mode="linear")
    assert y[0, 0, -2:].tolist() == [math.inf, math.inf]


def test_nearest_resizes_a_mask_of_ints(mode):
    mask = singe.tensor([[[1, 2]]], singe.uint8)
    y = mode.run(lambda mask: nn.interpolate(mask, 5), mask)
    assert (y.dtype, y.tolist()) == (singe.uint8, [[[1, 1, 1, 2, 2]]])


def test_transposed_convolutions_of_every_small_size():
    for size, kernel, stride, padding, extra, gap in itertools.product(
        (2, 5), (1, 3), (1, 2, 3), (0, 1), (0, 1, 2), (1, 3)
    ):
        if (size - 1) * stride + gap * (kernel - 1) + 1 > 2 * padding:
            arrays = [normal(2, 4, size), normal(4, 3, kernel), normal(6)]
            assert_agrees("conv_transpose1d", arrays, stride, padding, extra, 2, gap)


def test_convolution_functions_take_pytorchs_argument_order():
    assert_agrees("conv1d", [normal(2, 4, 9), normal(6, 2, 3), normal(6)], 2, 1, 3, 2)
    volumes = [normal(2, 4, 3, 5, 4), normal(4, 2, 2, 3, 1), normal(4)]
    assert_agrees("conv3d", volumes, (1, 2, 1), (1, 0, 2), (2, 1, 1), 2)
    assert_agrees("conv_transpose3d", volumes, (1, 2, 3), (1, 0, 2), (0, 1, 2), 2, (2, 1, 1))
    arrays = [normal(2, 4, 5, 3), normal(4, 3, 2, 3), normal(6)]
    assert_agrees("conv_transpose2d", arrays, (2, 3), (1, 0), (0, 2), 2, (3, 1))


@pytest.mark.parametrize("output_size", [(9, 7), (10, 8), (2, 3, 9, 9)])
def test_output_size_chooses_the_output_padding(output_size):
    twin = torch.nn.ConvTranspose2d(2, 3, 3, (2, 3), 1)
    record = {path: x.numpy() for path, x in twin.state_dict().items()}
    layer = singe.from_record(record, like=nn.ConvTranspose2d(2, 3, 3, (2, 3), 1))
    x = normal(2, 2, 5, 3)
    assert_close(layer(singe.tensor(x), output_size), twin(torch.tensor(x), output_size))
