"""Sizes that reach every blocking and packing path, special values, and the generated code."""

import itertools
import math
import operator

import numpy as np
import pytest

import singe
from singe import nn
from singe.compiler.cpu import target
from singe.compiler.cpu.codegen import driver
from singe.compiler.cpu.runtime import emitting, linking


def compiled_and_reference(function, *arrays, dtype=None):
    return [
        singe.jit(function)(*(singe.tensor(a, dtype, device) for a in arrays))
        for device in ("cpu", "numpy")
    ]


def whole_numbers(*shapes):
    """Their sums are exact in any order."""
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(np.float32) for shape in shapes]


@pytest.mark.parametrize("transposed", [(0, 0), (0, 1), (1, 0), (1, 1)], ids=str)
@pytest.mark.parametrize(
    "sizes", [(67, 2111, 301), (301, 70, 530), (5, 9000, 7), (2, 3, 2)], ids=str
)
def test_matmul(sizes, transposed, lanes):
    m, k, n = sizes
    a, b, bias = whole_numbers((m, k), (k, n), n)

    def product(x, y, bias):
        return (x.T if transposed[0] else x) @ (y.T if transposed[1] else y) + bias

    stored = [
        np.ascontiguousarray(x.T) if flag else x for x, flag in zip((a, b), transposed, strict=True)
    ]
    np.testing.assert_array_equal(singe.jit(product)(*stored, bias).numpy(), a @ b + bias)


@pytest.mark.parametrize("channels", [(3, 70), (150, 21)], ids=str)
@pytest.mark.parametrize("stride", [1, 2])
def test_convolution_and_its_gradients(channels, stride, lanes):
    def all_three(x, weight):
        x, weight = x.require_grad(), weight.require_grad()
        y = nn.conv2d(x, weight, stride=stride, padding=1)
        grads = y.backward(y.detach() % 3)
        return y, grads[x], grads[weight]

    arrays = whole_numbers((6, channels[0], 15, 13), (channels[1], channels[0], 3, 3))
    for result, expected in zip(*compiled_and_reference(all_three, *arrays), strict=True):
        np.testing.assert_array_equal(result.numpy(), expected.numpy())


@pytest.mark.parametrize(
    ("shape", "axis"), [((3_000_001,), 0), ((1_000_003, 3), 0), ((40, 70_001), 1)]
)
def test_long_sums_stay_accurate(shape, axis):
    x = np.full(shape, 0.1, np.float32)
    total = singe.jit(lambda x: x.sum(axis))(x)
    np.testing.assert_allclose(total.numpy(), x.sum(axis, np.float64), rtol=3e-6)


SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 1.0, -1.0, 0.1, 200.0, -200.0, 3e38, -7.0]


@pytest.mark.parametrize(
    "dtype", [singe.float32, singe.float64, singe.float16, singe.bfloat16], ids=str
)
def test_special_floats_mean_the_same_compiled(dtype):
    def everything(x, y):
        unary = [singe.exp, singe.expm1, singe.log, singe.sqrt, singe.tanh, singe.erf, abs, nn.relu]
        unary += [singe.sin, singe.cos]
        binary = [singe.maximum, singe.minimum, operator.mul, operator.sub, operator.truediv]
        binary += [operator.mod, operator.lt, operator.le, operator.eq, operator.ne]
        casts = [x.astype(t) for t in (singe.int8, singe.uint8, singe.int64, singe.bool)]
        return [f(x) for f in unary] + [f(x, y) for f in binary] + casts + [x.max(), y[1:12].min()]

    pairs = np.array(list(itertools.product(SPECIAL, repeat=2))).T
    for result, expected in zip(
        *compiled_and_reference(everything, *pairs, dtype=dtype), strict=True
    ):
        assert result.dtype is expected.dtype
        np.testing.assert_allclose(
            result.numpy().astype("d"), expected.numpy().astype("d"), rtol=1e-6, atol=1e-37
        )


def test_saturated_functions_are_exactly_one():
    x = np.r_[np.linspace(9.5, 30, 1000), np.inf]
    for result in singe.jit(lambda x: (singe.tanh(x), singe.erf(x / 2), -singe.erf(-x)))(x):
        np.testing.assert_array_equal(result.numpy(), 1)


@pytest.mark.parametrize("dtype", [singe.float16, singe.bfloat16], ids=str)
def test_half_types_convert_exactly(dtype):
    with np.errstate(all="ignore"):
        every = np.arange(2**16, dtype=np.uint16).view(dtype.numpy)
        wide = every.astype(np.float32)
        between = np.r_[wide[:-1] / 2 + wide[1:] / 2, wide * 1.0003]
        between = between[~(np.abs(between) < 2e-38)]
        expected = between.astype(dtype.numpy).astype(np.float32)
    np.testing.assert_array_equal(singe.jit(lambda x: x.astype(singe.float32))(every).numpy(), wide)
    rounded = singe.jit(lambda x: x.astype(dtype))(between)
    np.testing.assert_array_equal(rounded.numpy().astype(np.float32), expected)


@pytest.mark.parametrize("dtype", [singe.int8, singe.uint8, singe.int32, singe.int64], ids=str)
def test_integer_division_never_traps(dtype):
    low, high = dtype.limits
    values = [n for n in (low, high, 0, 1, -1, 7, -7, 2) if n >= low]
    pairs = np.array(list(itertools.product(values, repeat=2))).T
    results = compiled_and_reference(lambda a, b: (a // b, a % b, abs(a), -a), *pairs, dtype=dtype)
    for result, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(result.numpy(), expected.numpy(), strict=True)


def test_denormals_are_flushed_only_while_a_program_runs():
    tiny = singe.tensor([1e-30])
    assert singe.jit(lambda x: x * 1e-10)(tiny).item() == 0
    assert (tiny * 1e-10).item() > 0


TARGETS = {
    "zmm": target.Target("x86_64-unknown-linux-gnu", "skylake-avx512", "", 16, 32, True),
    "ymm": target.Target("x86_64-unknown-linux-gnu", "haswell", "", 8, 16, True),
    ".4s": target.Target("aarch64-unknown-linux-gnu", "neoverse-n1", "", 4, 32, True),
}


@pytest.mark.parametrize("register", TARGETS)
def test_heavy_kernels_use_whole_vector_registers(register, monkeypatch):
    """For other CPUs too, whose code is generated and read here but not run."""
    from singe.compiler import pipeline

    plans = []
    chosen, plan = TARGETS[register], pipeline.plan
    monkeypatch.setattr(
        "singe.compiler.pipeline.plan",
        lambda graph, host, fold, **_: (
            plans.append(plan(graph, chosen, fold)) or plan(graph, host, fold)
        ),
    )
    singe.jit(lambda x, w: nn.gelu(nn.conv2d(x, w)).sum((0, 2, 3))).explain(
        *whole_numbers((2, 8, 9, 9), (32, 8, 3, 3))
    )
    machine = emitting.target_machine(chosen)
    assert machine.emit_assembly(emitting.optimized(driver.generate(chosen), chosen))
    product, reduction = (
        machine.emit_assembly(
            emitting.optimized(linking.kernel_module(call.kernel, chosen), chosen)
        )
        for call in plans[0].calls
    )

    def count(assembly, *words):
        return sum(
            register in line and any(w in line for w in words) for line in assembly.splitlines()
        )

    assert count(product, "vfmadd", "fmla") >= 12
    assert count(reduction, "vaddps", "fadd") >= 1


@pytest.mark.parametrize("donate", [(), "table"], ids=["kept", "donated"])
def test_a_scatter_keeps_the_rest_of_its_base(donate):
    put = singe.jit(lambda table, rows: table.at[rows].set(-1.0), donate=donate)
    expected = np.arange(3e5, dtype=np.float32).reshape(1000, 300)
    table = singe.tensor(expected)
    for row in (0, 999, 500):
        table, expected[row] = put(table, np.array([row])), -1
    np.testing.assert_array_equal(table, expected)


def test_the_remainder_of_a_clipped_nan_is_nan():
    is_nan = singe.jit(lambda x: singe.isnan(singe.clip(x, -5, 5) % 7))
    assert is_nan(singe.tensor(float("nan"))).item()
