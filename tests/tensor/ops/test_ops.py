"""The table of ops on every device, compiled and not: values, types and derivatives."""

import functools
import inspect
import warnings
import zlib

import numpy as np
import pytest
from support.gradients import (
    assert_gradients,
    assert_gradients_are,
    derivative_of,
    finite_differences,
)
from tensor.ops.op_table import CASES

import singe
from singe.backends import devices
from singe.graph.node import ancestors
from singe.graph.tracing import Trace

SMOOTH = [case for case in CASES if case.smooth]
TYPES = {
    "f": [singe.float16, singe.bfloat16, singe.float64],
    "i": [singe.int8, singe.int16, singe.int32, singe.int64, singe.uint8],
    "b": [singe.bool],
}
# Half precision may be off by one rounding, and by what float32 loses before that.
TOLERANCES = {
    singe.float16: {"rtol": 2**-11 + 1e-5, "atol": 2e-6},
    singe.bfloat16: {"rtol": 2**-8 + 1e-5, "atol": 2e-6},
    singe.float32: {"rtol": 1e-5, "atol": 2e-6},
    singe.float64: {"rtol": 1e-12, "atol": 1e-14},
}
# No row can hold these: their results are no tensors, depend on the type, or have no fixed shape.
TESTED_APART = {
    "../test_types.py": "broadcast_shapes can_cast finfo iinfo isdtype nextafter result_type",
    "test_sets.py": "nonzero unique_all unique_counts unique_inverse unique_values",
    "../autodiff/test_custom.py": "custom_gradient",
    "../autodiff/test_engine.py": "grad",
    "../random/test_sampling.py": "seed",
}


def listed(result):
    return list(result) if isinstance(result, tuple | list) else [result]


def tensors(arrays):
    return [singe.tensor(array, array.dtype) for array in arrays]


def is_float(array):
    return array.dtype.kind not in "biu"


def assert_matches(case, results, arrays):
    """Compare with the reference in float64. A float result has the operands' type, or float32."""
    floats = singe.result_type(arrays[0].dtype, 1.0) if arrays else singe.float32
    with warnings.catch_warnings(action="ignore"):
        expected = case.reference(*(a.astype(np.float64) if is_float(a) else a for a in arrays))
        wanted = list(map(np.asarray, listed(expected)))
        if wanted and is_float(wanted[0]) and arrays and not is_float(arrays[0]):
            # NumPy would compute the functions of small ints in half precision.
            wanted = list(map(np.asarray, listed(case.reference(*(a * 1.0 for a in arrays)))))
    for result, array in zip(listed(results), wanted, strict=True):
        if is_float(array):
            assert result.dtype is floats
            found = result.numpy().astype(np.float64)
            np.testing.assert_allclose(found, array, **TOLERANCES[floats], strict=True)
        else:
            array = array.astype(np.int64) if array.dtype == np.uint64 else array
            np.testing.assert_array_equal(result.numpy(), array, strict=True)


def with_special_values(array, rng):
    special = rng.choice([np.nan, np.inf, -np.inf, 0.0, -0.0], array.shape)
    return np.where(rng.random(array.shape) < 0.3, special, array).astype(array.dtype)


def as_view(array):
    """The same values, lying backwards, transposed and with gaps."""
    if not array.ndim:
        return singe.tensor(array)
    spread = singe.tensor(np.flip(array).T.repeat(2, axis=-1))
    return singe.permute_dims(singe.flip(spread)[..., ::2], range(array.ndim)[::-1])


def joined(op):
    """The op, with all its float results in one tensor."""
    return lambda *xs: singe.concat([y for y in listed(op(*xs)) if y.dtype.is_float], axis=None)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_values(case, mode):
    rng = np.random.default_rng(0)
    op, arrays = mode.wrap(case.op), case.arrays(rng)
    results = op(*tensors(arrays))
    assert {y.device for y in listed(results)} == {singe.zeros(()).device}
    assert_matches(case, results, arrays)
    assert_matches(case, op(*map(as_view, arrays)), arrays)
    for _ in range(4 if case.special and case.kinds[0] == "f" else 0):
        special = [with_special_values(array, rng) for array in arrays]
        assert_matches(case, op(*tensors(special)), special)


@pytest.mark.parametrize("case", [case for case in CASES if case.edges], ids=str)
def test_empty_and_zero_dimensional_operands(case, mode):
    rng = np.random.default_rng(1)
    for shapes in case.edges:
        arrays = case.arrays(rng, shapes=shapes)
        assert_matches(case, mode.run(case.op, *tensors(arrays)), arrays)
        if case.smooth and not mode.compiled and listed(case.op(*tensors(arrays))):
            assert_gradients(joined(case.op), arrays, rng)


@pytest.mark.parametrize("case", [case for case in CASES if case.shapes], ids=str)
def test_element_types(case, mode):
    rng = np.random.default_rng(2)
    types = [t for kind in case.kinds for t in TYPES[kind] if case.one_op or not t.is_half]
    if mode.compiled:  # each type costs a compilation, so the rows take turns
        types = [types[zlib.crc32(case.name.encode()) % len(types)]]
    for dtype in types:
        arrays = case.arrays(rng, dtype)
        assert_matches(case, mode.run(case.op, *tensors(arrays)), arrays)


@functools.cache
def derivative_problem(row, order):
    """A function, its operands and its finite differences, which every mode shares."""
    case, rng = SMOOTH[row], np.random.default_rng(3)
    function, arrays = joined(case.op), case.arrays(rng)
    function = function if order == 1 else derivative_of(function, rng)
    return function, arrays, *finite_differences(function, arrays, rng)


@pytest.mark.parametrize("order", [1, 2], ids=["first", "second"])
@pytest.mark.parametrize("row", range(len(SMOOTH)), ids=lambda row: SMOOTH[row].name)
def test_derivatives(row, order, mode):
    assert_gradients_are(*derivative_problem(row, order), mode.wrap)


@pytest.mark.parametrize("case", SMOOTH, ids=str)
def test_float32_needs_no_float64(case):
    """Apple's GPUs have none."""
    trace = Trace(devices.backend_of("numpy"))
    arrays = case.arrays(np.random.default_rng(4))
    with trace.recording():
        inputs = [x.require_grad() for x in tensors(arrays)]
        y = joined(case.op)(*inputs).sum()
        grads = y.backward()
    nodes = ancestors([y._data, *(grads[key]._data for key in grads)])
    assert singe.float64 not in {node.dtype for node in nodes}


def test_every_public_function_has_a_row(request):
    public = {name: getattr(singe, name) for name in singe.__all__}
    functions = {
        name
        for name, value in public.items()
        if inspect.isfunction(value) and value.__module__.startswith("singe.tensor.")
    }
    covered = {case.name.partition("-")[0] for case in CASES}
    for file, names in TESTED_APART.items():
        text = (request.path.parent / file).read_text()
        covered |= {name for name in names.split() if f"singe.{name}" in text}
    assert len(functions) > 100
    assert functions - covered == set()
