"""Loops with an operand that lies across their vectors."""

import numpy as np
import pytest
from support.passes import AVX2, results

import singe
from singe import nn
from singe.compiler.cpu.codegen.short_rows import across_short_rows
from singe.compiler.cpu.codegen.transposes import with_transposes
from singe.compiler.ir.stage import Opcode

FUNCTIONS = {
    "copy": lambda x, y: x.mT,
    "sum": lambda x, y: x.mT + y,
    "reduction": lambda x, y: (x.mT * y).sum((0, 1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_no_vector_is_moved_an_element_at_a_time(name):
    call, *_ = results(FUNCTIONS[name], (16, 48, 400), (16, 400, 48))["build kernels"]
    kernel, transposes = with_transposes(call.kernel, AVX2)
    assert [transpose.side for transpose in transposes] == [8]
    accesses = (x.attr for x in kernel.instructions if x.op in (Opcode.LOAD, Opcode.STORE))
    assert {address.strides[-1] for address in accesses} == {1}


@pytest.mark.parametrize(
    ("shape", "dtype"), [((9, 27, 301), np.float32), ((2, 1005, 13), np.float64)], ids=str
)
def test_blocks_that_no_square_divides(shape, dtype, lanes):
    rng = np.random.default_rng(0)
    x, y = (rng.integers(-9, 9, own).astype(dtype) for own in (shape, (shape[0], *shape[:0:-1])))
    operands = (singe.tensor(z, getattr(singe, z.dtype.name)) for z in (x, y))
    found = singe.jit(lambda x, y: [f(x, y) for f in FUNCTIONS.values()])(*operands)
    for result, function in zip(found, FUNCTIONS.values(), strict=True):
        np.testing.assert_array_equal(result.numpy(), function(x, y))


def loss_and_gradient(x, labels):
    x = x.require_grad()
    loss = nn.cross_entropy(x, labels)
    return loss, loss.backward()[x]


@pytest.mark.parametrize(("classes", "vector_axis"), [(3, 5001), (10, 10)])
def test_vectors_run_across_rows_that_are_very_short(classes, vector_axis, lanes):
    calls = results(loss_and_gradient, (5001, classes), ((5001,), singe.int64))["build kernels"]
    (kernel,) = (call.kernel for call in calls if call.kernel.sizes == (5001, classes))
    assert across_short_rows(kernel, AVX2).sizes[-1] == vector_axis
    rng = np.random.default_rng(0)
    arrays = rng.normal(size=(5001, classes)).astype(np.float32), rng.integers(classes, size=5001)
    found, expected = (
        singe.jit(loss_and_gradient)(*(singe.tensor(x, device=device) for x in arrays))
        for device in ("cpu", "numpy")
    )
    for result, reference in zip(found, expected, strict=True):
        np.testing.assert_allclose(result.numpy(), reference.numpy(), rtol=1e-5, atol=1e-10)
