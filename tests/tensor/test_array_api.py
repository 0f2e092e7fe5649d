"""The array API standard: its names, its special values, and libraries that are written to it."""

import math
import os
import subprocess
import sys

import numpy as np
import pytest
from einops import array_api as einops
from support.gradients import assert_gradients

import singe
from singe import nn

# All of version 2025.12 but the names for complex types and for uint16, uint32 and uint64.
NAMES = """
    e inf nan newaxis pi bool int8 int16 int32 int64 uint8 float32 float64
    arange asarray empty empty_like eye from_dlpack full full_like linspace meshgrid ones ones_like
    tril triu zeros zeros_like astype can_cast finfo iinfo isdtype result_type
    abs acos acosh add asin asinh atan atan2 atanh bitwise_and bitwise_invert bitwise_left_shift
    bitwise_or bitwise_right_shift bitwise_xor ceil clip conj copysign cos cosh divide equal exp
    expm1 floor floor_divide greater greater_equal hypot isfinite isinf isnan less less_equal log
    log1p log2 log10 logaddexp logical_and logical_not logical_or logical_xor maximum minimum
    multiply negative nextafter not_equal positive pow real reciprocal remainder round sign signbit
    sin sinh sqrt square subtract tan tanh trunc take take_along_axis
    matmul matrix_transpose tensordot vecdot broadcast_arrays broadcast_shapes broadcast_to concat
    expand_dims flip moveaxis permute_dims repeat reshape roll squeeze stack tile unstack
    argmax argmin count_nonzero nonzero searchsorted where isin unique_all unique_counts
    unique_inverse unique_values argsort sort cumulative_prod cumulative_sum max mean min prod std
    sum var all any diff linalg
"""
UNARY = """
    abs acos acosh asin asinh atan atanh ceil cos cosh exp expm1 floor isfinite isinf isnan log
    log1p log2 log10 negative positive reciprocal round sign signbit sin sinh sqrt square tan tanh
    trunc
"""
BINARY = "add atan2 copysign divide floor_divide hypot logaddexp multiply pow remainder subtract"
SPECIAL = [math.nan, *(s * x for s in (1, -1) for x in (0.0, 0.5, 1, 2, 2.5, 3, math.inf))]


def test_the_namespace_is_singe_and_has_every_name():
    for x in (singe.ones(2), nn.Param(singe.ones(2))):
        assert x.__array_namespace__() is singe
        assert x.__array_namespace__(api_version=singe.__array_api_version__) is singe
        assert x.__array_namespace__(api_version="2022.12") is singe
    assert [name for name in NAMES.split() if name not in singe.__all__] == []
    with pytest.raises(ValueError, match=r"unknown api_version '2020\.10'"):
        x.__array_namespace__(api_version="2020.10")


def test_the_types_that_it_reports():
    info = singe.__array_namespace_info__()
    names = ["bool", "uint8", "int8", "int16", "int32", "int64", "float32", "float64"]
    assert info.dtypes() == {name: getattr(singe, name) for name in names}
    assert list(info.dtypes(kind=("bool", "unsigned integer"), device="numpy")) == names[:2]
    assert list(info.dtypes(kind="numeric")) == names[1:]
    assert info.dtypes(kind="complex floating") == {}
    for dtype in (singe.float32, singe.float64):
        singe.set_default_dtype(dtype)
        made = [singe.asarray(1.0), singe.asarray(1), singe.argmax(singe.ones(2))]
        kinds = ["real floating", "integral", "indexing"]
        assert info.default_dtypes() == {k: x.dtype for k, x in zip(kinds, made, strict=True)}
    with pytest.raises(ValueError, match="unknown kind 'float'"):
        info.dtypes(kind="float")
    for query in (info.dtypes, info.default_dtypes):
        with pytest.raises(ValueError, match="unknown device 'tpu'"):
            query(device="tpu")


def test_the_devices_and_capabilities_that_it_reports(mode):
    info, seen = singe.__array_namespace_info__(), []
    assert info.default_device() == singe.ones(1).device and info.default_device() in info.devices()
    mode.run(lambda x: seen.append((info.default_device(), info.capabilities())), singe.ones(1))
    ((device, able),) = seen
    assert device == info.default_device()
    assert able["boolean indexing"] is able["data-dependent shapes"] is not mode.compiled
    assert (singe.ones((1,) * able["max dimensions"]) * 2).sum() == 2


def test_to_device_keeps_the_gradient():
    x = singe.ones(2).require_grad()
    y = x.to_device("numpy", stream=None)
    assert y.device == "numpy" and singe.grad((3 * y).sum(), x).tolist() == [3, 3]
    with pytest.raises(ValueError, match="no streams"):
        _ = x.to_device("numpy", stream=1)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 3)])
def test_an_empty_axis_of_a_mask_fits_any_size(mode, shape):
    x, mask = singe.ones((2, 3, 4)), singe.ones(shape, dtype=singe.bool)
    assert x[mask].shape == x[mask.numpy()].shape == (0, *x.shape[len(shape) :])
    assert mode.run(lambda x, mask: x.at[mask].set(5), x, mask).tolist() == x.tolist()
    assert x.at[mask].add(x[mask]).tolist() == x.tolist()
    with pytest.raises(IndexError, match=r"a mask of shape \(5, 0\)"):
        x[singe.ones((5, 0), dtype=singe.bool)]


def test_a_scalar_converts_to_complex():
    assert [complex(singe.tensor(x)) for x in (True, 2, -0.5)] == [1, 2, -0.5]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_special_values_and_the_signs_of_zeros(mode, dtype):
    """NumPy's functions follow the standard's special cases."""
    a, b = (grid.astype(dtype) for grid in np.meshgrid(SPECIAL, SPECIAL))

    def everything(xp, a, b):
        unary = {name: getattr(xp, name)(a) for name in UNARY.split()}
        return unary | {name: getattr(xp, name)(a, b) for name in BINARY.split()}

    found = mode.run(everything, singe, singe.from_dlpack(a), singe.from_dlpack(b))
    with np.errstate(all="ignore"):
        expected = everything(np, a, b)
    for name, y in expected.items():
        np.testing.assert_allclose(found[name].numpy(), y, rtol=1e-6, err_msg=name, strict=True)
        assert (np.signbit(found[name].numpy()) == np.signbit(y))[y == 0].all(), name


def pack_and_unpack(x):
    packed, shapes = einops.pack([x, 2 * x[:, 0], x[:, :, None]], "b * c")
    return einops.unpack(packed * packed, shapes, "b * c")[1] + packed[:, -1]


EINOPS = {
    "heads": lambda x: einops.rearrange(x, "b n (h d) -> (b h) d n", h=2),
    "patches": lambda x: einops.rearrange(x, "b (n p) c -> b n (p c)", p=2),
    "list": lambda x: einops.rearrange([x, x * x], "k ... c -> ... (c k)"),
    "pool": lambda x: einops.reduce(x, "b (n 2) c -> c b n", "max"),
    "mean": lambda x: einops.reduce(x, "b n c -> b () c", "mean"),
    "prod": lambda x: einops.reduce(x, "b n c -> n b", "prod"),
    "repeat": lambda x: einops.repeat(x, "b n c -> b (n 2) k c", k=3),
    "repeat-by-a-size": lambda x: einops.repeat(x[0, 0], "c -> b c", b=x.shape[0]),
    "pack": pack_and_unpack,
}


@pytest.mark.parametrize("function", EINOPS.values(), ids=EINOPS)
class TestEinops:
    def test_values_and_gradients(self, function):
        rng = np.random.default_rng(0)
        x = rng.normal(size=(2, 4, 6))
        np.testing.assert_allclose(einops.asnumpy(function(singe.from_dlpack(x))), function(x))
        assert_gradients(function, [x], rng)

    def test_under_vmap(self, function, mode):
        x = singe.random.normal((3, 2, 4, 6))
        expected = [function(item) for item in x.numpy()]
        np.testing.assert_allclose(mode.run(singe.vmap(function), x), expected, atol=1e-5)

    def test_one_program_serves_free_axes(self, function):
        compiled = singe.jit(function, free_axes={"x": ("batch", "length")})
        for shape in [(2, 4, 6), (3, 8, 6), (5, 6, 6)]:
            x = singe.random.normal(shape)
            np.testing.assert_allclose(compiled(x), function(x.numpy()), atol=1e-5, strict=True)
        assert compiled.compilations == 1


def test_einops_checks_free_sizes_at_every_call():
    compiled = singe.jit(EINOPS["patches"], free_axes={"x": ("batch", "length")})
    assert compiled(singe.ones((2, 4, 6))).shape == (2, 2, 12)
    with pytest.raises(einops.EinopsError, match="can't divide axis of length 5"):
        compiled(singe.ones((2, 5, 6)))


def test_libraries_that_do_not_dispatch_still_get_arrays():
    from scipy import special
    from sklearn import metrics

    x, labels = singe.tensor([0.2, 0.9, 0.6]), singe.tensor([0, 1, 0])
    assert type(np.mean(x)) is np.float32 and type(special.softmax(x)) is np.ndarray
    assert metrics.roc_auc_score(labels, x) == 1
    assert metrics.accuracy_score(labels, x.round()) == pytest.approx(2 / 3)


SCIPY = """
import numpy as np, singe
from scipy import integrate, special, stats

singe.set_default_dtype(singe.float64)
x = singe.random.uniform((3, 5)).require_grad()
for function in (special.softmax, integrate.trapezoid, stats.gmean, special.erfinv):
    y = function(x / 4)
    assert type(y) is singe.Tensor
    np.testing.assert_allclose(y, function(x.numpy() / 4), rtol=1e-12)
assert singe.grad(integrate.trapezoid(x).sum(), x)[0].tolist() == [0.5, 1, 1, 1, 0.5]
"""


def test_scipy_computes_with_tensors_when_asked():
    environment = os.environ | {"SCIPY_ARRAY_API": "1"}
    subprocess.run([sys.executable, "-c", SCIPY], env=environment, check=True)
