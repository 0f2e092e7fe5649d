"""A large matrix times a vector reads four runs of rows at a time."""

import numpy as np
import pytest
from support.passes import results

import singe


@pytest.mark.parametrize(("rows", "iterations"), [(512, 128), (513, 129), (64, 64)])
def test_only_a_large_matrix_is_read_in_quarters(rows, iterations):
    (call,) = results(lambda w, x: w @ x, (rows, 300), (300,))["build kernels"]
    assert call.kernel.sizes == (iterations, 300)


@pytest.mark.parametrize("rows", [512, 513, 515])
def test_rows_that_two_quarters_share_are_added_to_a_donated_vector_once(rows):
    rng = np.random.default_rng(0)
    w, x = (rng.integers(-3, 4, shape).astype(np.float32) for shape in [(rows, 300), 300])
    step = singe.jit(lambda total, w, x: total + w @ x + singe.arange(rows), donate="total")
    total = singe.zeros(rows)
    for _ in range(3):
        total = step(total, w, x)
    np.testing.assert_array_equal(total, 3 * (w @ x + np.arange(rows)))


@pytest.mark.parametrize("shape", [(3, 9001), (33, 8192), (2, 300_007)], ids=str)
@pytest.mark.parametrize(
    "free_axes", [None, {"w": (None, "n"), "x": ("n",)}], ids=["fixed", "free"]
)
def test_a_long_row_does_not_drift(shape, free_axes, lanes):
    w, x = np.full(shape, 0.1, np.float32), np.linspace(1, 1.01, shape[1], dtype=np.float32)
    w[:, -1] = 100 * np.arange(shape[0])
    found = singe.jit(lambda w, x: (w * x).sum(1), free_axes=free_axes)(w, x)
    np.testing.assert_allclose(found.numpy(), w.astype(np.float64) @ x, rtol=3e-7)
