"""Short rows are reduced several at a time, and what follows runs on a vector of their results."""

import numpy as np
import pytest
from support.passes import AVX2, results

import singe
from singe.compiler.cpu.codegen.row_groups import grouped

FUNCTIONS = {
    "layer": lambda w, x, bias: abs((w * x).sum(-1) + bias),
    "maximum": lambda w, x, bias: w.max(-1) * bias,
    "scaled": lambda w, x, bias: (w * bias[0]).sum(-1),
    "position": lambda w, x, bias: w.min(-1) + singe.arange(len(bias)),
    "reversed": lambda w, x, bias: w.sum(-1) - bias[::-1],
    "gather": lambda w, x, bias: bias[singe.clip(w.sum(-1), 0, 7).astype(singe.int64)],
}


@pytest.mark.parametrize(
    ("shape", "rows"), [((64, 64), 8), ((64, 4), 4), ((4, 64), None), ((64, 1024), None)], ids=str
)
def test_only_many_short_rows_are_grouped(shape, rows):
    (call,) = results(lambda w, x: singe.tanh(w @ x), shape, shape[1:])["build kernels"]
    group = grouped(call.kernel, AVX2)
    assert (group and group.rows) == rows


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((9, 3), np.float32), ((3, 21, 19), np.float64), ((203, 301), np.float32)],
    ids=str,
)
def test_rows_and_tasks_that_no_group_divides(name, shape, dtype, lanes):
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-3, 4, own).astype(dtype) for own in (shape, shape[-1], shape[-2])]
    if name != "gather":
        arrays[0][..., 5, -1] = np.nan
    found, expected = (
        singe.jit(FUNCTIONS[name])(*(singe.tensor(x, x.dtype.name, device=device) for x in arrays))
        for device in ("cpu", "numpy")
    )
    np.testing.assert_array_equal(found.numpy(), expected.numpy())


def test_equal_rows_give_equal_bits_and_a_donated_vector_is_added_once(lanes):
    row, x = np.random.default_rng(0).normal(size=(2, 301)).astype(np.float32)
    step = singe.jit(lambda total, w, x: total + w @ x, donate="total")
    total = step(singe.ones(203), np.tile(row, (203, 1)), x).numpy()
    assert len(set(total)) == 1
    np.testing.assert_allclose(total[0], 1 + row.astype(np.float64) @ x, rtol=1e-5)
