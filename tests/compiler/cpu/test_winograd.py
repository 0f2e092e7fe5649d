"""Sums of small whole numbers stay exact through Winograd's transforms, which only halve them."""

import numpy as np
import pytest
from support import passes

import singe
from singe import nn
from singe.compiler.cpu.runtime import cores


def with_gradients(x, weight, grad):
    """Of tensors whose channels lie last, as they do inside a network."""
    x, grad = (singe.moveaxis(a, -1, 1) for a in (x, grad))
    x, weight = x.require_grad(), weight.require_grad()
    y = nn.conv2d(x, weight, padding=1)
    grads = y.backward(grad)
    return y, grads[x], grads[weight]


def shapes_of(images, height, width, channels, filters):
    sides = images, height, width
    return (*sides, channels), (filters, channels, 3, 3), (*sides, filters)


def whole_numbers(*sizes):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes_of(*sizes)]


def assert_as_on_numpy(compiled, arrays):
    assert compiled.explain(*arrays).count("by Winograd") == 3
    expected = with_gradients(*(singe.tensor(x, device="numpy") for x in arrays))
    for result, reference in zip(compiled(*arrays), expected, strict=True):
        np.testing.assert_array_equal(result.numpy(), reference.numpy())


@pytest.mark.parametrize(
    ("sizes", "dtype", "count"),
    [
        ((8, 32, 32, 16, 16), singe.float32, 3),
        ((1, 14, 14, 256, 256), singe.float32, 2),  # the weight's gradient is unfolded
        ((1, 7, 7, 512, 512), singe.float32, 0),
        ((8, 32, 32, 3, 64), singe.float32, 0),
        ((64, 2, 32, 64, 64), singe.float32, 0),
        ((8, 32, 32, 16, 16), singe.float64, 0),
    ],
    ids=str,
)
def test_it_is_used_where_it_pays(sizes, dtype, count):
    plan = passes.results(with_gradients, *((x, dtype) for x in shapes_of(*sizes)))["plan memory"]
    assert sum("Winograd" in type(call.kernel).__name__ for call in plan.calls) == count


def test_odd_sizes_with_infinities_and_nans(lanes):
    compiled = singe.jit(with_gradients)
    assert_as_on_numpy(compiled, whole_numbers(3, 13, 11, 19, 37))
    rng = np.random.default_rng(0)
    for operand in range(3):
        arrays = whole_numbers(3, 13, 11, 19, 37)
        arrays[1 if operand == 0 else 0].flat[::5] = -0.0  # not to be taken for padding
        special = arrays[operand]
        special.flat[rng.integers(special.size, size=4)] = np.inf, np.inf, -np.inf, np.nan
        assert_as_on_numpy(compiled, arrays)


def test_free_axes():
    axes = ("images", "height", "width", None)
    compiled = singe.jit(with_gradients, free_axes={"x": axes, "grad": axes})
    for sides in [(2, 12, 9), (3, 5, 2), (1, 2, 131)]:
        arrays = whole_numbers(*sides, 16, 24)
        expected = with_gradients(*(singe.tensor(x, device="numpy") for x in arrays))
        for result, reference in zip(compiled(*arrays), expected, strict=True):
            np.testing.assert_array_equal(result.numpy(), reference.numpy())
    assert compiled.compilations == 1 and "by Winograd" in compiled.explain(*arrays)


def test_it_is_accurate_and_gives_the_same_bits_for_any_number_of_threads(monkeypatch):
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x, np.float32) + 1 for x in shapes_of(2, 14, 14, 64, 48)]
    results = singe.jit(with_gradients)(*arrays)
    exact = with_gradients(*(singe.tensor(x, singe.float64, "numpy") for x in arrays))
    monkeypatch.setattr(cores, "thread_count", lambda: 13)
    planned_for_more = singe.jit(with_gradients)(*arrays)
    for result, again, reference in zip(results, planned_for_more, exact, strict=True):
        assert np.abs(result.numpy() - reference.numpy()).max() < 5e-7 * reference.max().item()
        assert result.numpy().tobytes() == again.numpy().tobytes()
