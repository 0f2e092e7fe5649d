"""`grid_sample` and `affine_grid` against PyTorch."""

import itertools
import math

import numpy as np
import pytest
from support.gradients import assert_gradients, derivative_of
from support.modes import Mode
from support.twins import assert_same_function
from torch.nn import functional

import singe
from singe import nn

PADDINGS = ["zeros", "border", "reflection"]
KINDS = [(2, "bilinear"), (2, "nearest"), (2, "bicubic"), (3, "bilinear"), (3, "nearest")]


def operands(sizes, *, ties=False):
    """With `ties`, points lie on elements, halfway between them, and on the edges."""
    rng, shape = np.random.default_rng(sizes), (2, *(3, 4, 2)[: len(sizes)], len(sizes))
    grid = rng.integers(-12, 13, shape) / 4 if ties else rng.normal(0, 1.5, shape)
    return [rng.standard_normal((2, 3, *sizes), np.float32), grid.astype(np.float32)]


def assert_samples_alike(arrays, settings, mode):
    ours, theirs = (lambda x, g, f=f: f.grid_sample(x, g, *settings) for f in (nn, functional))
    assert_same_function(ours, theirs, arrays, mode)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(("rank", "kind"), KINDS)
def test_every_mode_inside_outside_and_on_ties(rank, kind, padding):
    sizes = (1, 1, 1), (4, 5, 3), (2, 1, 8)
    for size, corners, ties in itertools.product(sizes, (False, True), (False, True)):
        arrays = operands(size[:rank], ties=ties)
        assert_samples_alike(arrays, (kind, padding, corners), Mode("cpu", False))


@pytest.mark.parametrize(
    ("rank", "kind", "padding"),
    [(2, "bilinear", "zeros"), (2, "bicubic", "reflection"), (3, "nearest", "border")],
)
def test_on_every_device(rank, kind, padding, mode):
    assert_samples_alike(operands((4, 5, 3)[:rank]), (kind, padding, False), mode)


@pytest.mark.parametrize(
    ("kind", "padding", "expected"),
    [
        ("bilinear", "zeros", [math.nan, 0, 0, 0, 2]),
        ("nearest", "zeros", [0, 0, 0, 0, 2]),
        ("bilinear", "border", [1, 3, 1, 3, 2]),
        ("bicubic", "border", [math.nan, math.nan, math.nan, 3, 2]),
    ],
)
def test_coordinates_that_are_huge_or_not_finite(kind, padding, expected, mode):
    grid = singe.tensor([[[[x, 0] for x in (math.nan, math.inf, -math.inf, 1e30, 0)]]])
    y = mode.run(nn.grid_sample, singe.tensor([[[[1.0, 2, 3]]]]), grid, kind, padding)
    np.testing.assert_array_equal(y.numpy().ravel(), expected)


def test_zero_padding_reads_no_element():
    x, grid = singe.full((1, 1, 2, 2), math.inf), singe.full((1, 1, 1, 2), 3.0)
    assert nn.grid_sample(x, grid).item() == 0


@pytest.mark.parametrize("kind", ["bilinear", "bicubic"])
def test_second_derivatives(kind):
    rng = np.random.default_rng(0)
    slopes = derivative_of(lambda x, grid: nn.grid_sample(x, grid, kind, "reflection"), rng)
    assert_gradients(slopes, operands((3, 2)), rng)


def test_half_precision_rounds_once():
    x, grid = (singe.tensor(a, singe.float16) for a in operands((40, 50)))
    wide = nn.grid_sample(x.astype(singe.float32), grid.astype(singe.float32))
    np.testing.assert_array_equal(
        nn.grid_sample(x, grid).numpy(), wide.astype(singe.float16).numpy(), strict=True
    )


@pytest.mark.filterwarnings("ignore:Since version 1.3.0")
@pytest.mark.parametrize(
    ("size", "corners"), [((2, 1, 3, 4), False), ((2, 3, 4, 1, 5), True), ((1, 1, 1, 2), False)]
)
def test_affine_grid(size, corners, mode):
    rank = len(size) - 2
    theta = np.random.default_rng(0).standard_normal((size[0], rank, rank + 1), np.float32)
    ours, theirs = (lambda t, f=f: f.affine_grid(t, size, corners) for f in (nn, functional))
    assert_same_function(ours, theirs, [theta], mode)
