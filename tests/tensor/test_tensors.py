"""Making and reading tensors, their types, and the errors for bad operands."""

import math
import pickle

import numpy as np
import pytest
import torch

import singe
from singe import nn
from singe.backends.numpy.erf import erf
from singe.tensor.methods import Methods


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1.5], singe.float32),
        (np.ones(1), singe.float32),
        ([1], singe.int64),
        (True, singe.bool),
        (np.ones(1, np.uint8), singe.uint8),
        (torch.ones(1, dtype=torch.float16), singe.float16),
    ],
)
def test_default_types(values, dtype):
    assert singe.tensor(values).dtype is dtype


def test_nothing_done_to_an_array_changes_a_tensor():
    source = np.ones(2, np.float32)
    x = singe.tensor(source)
    for array in (source, x.numpy(), np.asarray(x), np.from_dlpack(x)):
        array[0] = 5
    assert x.tolist() == [1, 1]


@pytest.mark.parametrize(
    ("left", "right", "result"),
    [
        (singe.float16, 1.5, singe.float16),
        (singe.float32, np.float64(1.5), singe.float32),
        (singe.uint8, 2, singe.uint8),
        (singe.int32, 1.5, singe.float32),
        (singe.bool, 2, singe.int64),
        (singe.int64, singe.float16, singe.float16),
        (singe.int32, singe.float32, singe.float32),
        (singe.uint8, singe.int8, singe.int16),
        (singe.float16, singe.bfloat16, singe.float32),
    ],
)
def test_promotion(left, right, result, mode):
    other = singe.ones(2, dtype=right) if isinstance(right, singe.DType) else right
    y = mode.run(singe.add, singe.ones(2, dtype=left), other)
    assert y.dtype is result
    assert y.numpy().dtype == result.numpy


def test_printing_and_pickling():
    x = singe.tensor([[1, 2]], singe.int8, "numpy")
    assert repr(pickle.loads(pickle.dumps(x))) == "tensor([[1, 2]], dtype=int8, device='numpy')"
    assert repr(singe.zeros((0, 2))) == "tensor([], shape=(0, 2), dtype=float32)"
    assert f"{singe.tensor(0.12345):.2f}" == "0.12"


def test_the_reference_erf_is_right_to_the_last_bits():
    x = np.r_[np.linspace(-7, 7, 20_001), np.geomspace(1e-300, 1, 1000)]
    np.testing.assert_allclose(erf(x), [math.erf(value) for value in x], rtol=1e-15)


MISTAKES = [
    (lambda: singe.ones((2, 3)) + singe.ones(2), ValueError, r"add: shapes \(2, 3\) and \(2,\)"),
    (lambda: singe.ones((2, 3)) @ singe.ones((2, 3)), ValueError, r"3 and 2 differ.*rhs\.mT"),
    (lambda: singe.ones(6).reshape(4, -1), ValueError, r"6 elements of shape \(6,\)"),
    (lambda: singe.ones(2).sum(axis=1), IndexError, "axis 1 is out of range"),
    (lambda: singe.ones(0).max(), ValueError, "no elements"),
    (lambda: singe.ones(2)[2], IndexError, "index 2 is out of range"),
    (lambda: singe.ones(2).item(), ValueError, "not one number"),
    (lambda: singe.ones(2).__setitem__(0, 1), TypeError, "cannot be changed in place"),
    (lambda: singe.ones(2) + np.ones(2), TypeError, r"singe\.tensor"),
    (lambda: singe.ones(2, dtype=singe.uint8) + 300, ValueError, "300 does not fit uint8"),
    (lambda: singe.tensor([300], singe.uint8), ValueError, "300 does not fit uint8"),
    (lambda: singe.tensor([[1], [2, 3]]), ValueError, "different lengths"),
    (lambda: singe.tensor(["a"]), TypeError, "text"),
    (lambda: singe.tensor([1j]), TypeError, "complex128 is not an element type"),
    (lambda: singe.ones(2, device="gpu"), ValueError, "unknown device 'gpu'"),
    (
        lambda: singe.ones(1, device="cpu") * singe.ones(1, device="numpy"),
        ValueError,
        "different devices",
    ),
    (lambda: nn.Linear(3, 2)(singe.ones((5, 4))), ValueError, r"\(5, 4\).*\(2, 3\)"),
    (lambda: nn.Linear(3, 2)(singe.arange(3)), TypeError, "expected a float tensor, got int64"),
    (lambda: nn.Conv2d(3, 2, 1)(singe.ones((1, 8, 8, 3))), ValueError, "8 channels.*takes 3"),
    (lambda: nn.Conv2d(1, 2, 5)(singe.ones((1, 1, 4, 9))), ValueError, "smaller than the kernel"),
    (lambda: nn.BatchNorm2d(2)(singe.ones((1, 2, 1, 1))), ValueError, "one value per channel"),
    (
        lambda: nn.cross_entropy(singe.ones((2, 3)), singe.arange(3)),
        ValueError,
        r"labels of shape \(2,\)",
    ),
    (lambda: nn.cross_entropy(singe.ones((2, 3, 4)), singe.arange(2)), ValueError, "axis="),
    (
        lambda: nn.cross_entropy(singe.ones((1, 3)), singe.tensor([3])),
        IndexError,
        "label 3 .* 3 classes",
    ),
    (
        lambda: nn.cross_entropy(singe.ones((1, 3)), singe.tensor([-1])),
        IndexError,
        "label -1 .* 3 classes",
    ),
    (lambda: nn.mse_loss(singe.ones((3, 1)), singe.ones(3)), ValueError, r"\(3, 1\).*\(3,\)"),
]


@pytest.mark.parametrize(("mistake", "builtin", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_errors_name_the_cause(mistake, builtin, message, mode):
    with pytest.raises(builtin, match=message) as caught:
        mode.run(mistake)
    assert isinstance(caught.value, singe.SingeError)


def test_an_op_that_changes_nothing_returns_a_new_object():
    """Or donating its operand would spoil its result."""
    x = singe.arange(3)
    results = [+x, x.T, x[...], x.round(), x.flatten(), x.clip(), x**1, x.at[:0].set(0)]
    results += [singe.pad(x, 0), singe.pad(x, 0, "edge"), singe.roll(x, 3, axis=0)]
    results += [singe.asarray(x), singe.einsum("i", x), singe.diff(x, n=0), singe.tile(x, 1)]
    results += [*singe.split(x, 1), *singe.broadcast_arrays(x), singe.permute_dims(x, [0])]
    assert all(y is not x and y.tolist() == [0, 1, 2] for y in results)


def test_printing_is_short_and_says_what_the_values_do_not():
    x = singe.arange(6.0).reshape(2, 3).require_grad() / 4
    assert repr(x) == "tensor([[0.  , 0.25, 0.5 ],\n        [0.75, 1.  , 1.25]], tracked)"
    assert repr(singe.tensor(1 / 3, singe.bfloat16)) == "tensor(0.334, dtype=bfloat16)"
    assert repr(singe.ones(2000, dtype=singe.int64)) == (
        "tensor([1, 1, 1, ..., 1, 1, 1], shape=(2000,), dtype=int64)"
    )
    assert singe.jit(repr)(x.detach()) == "tensor(<traced>, shape=(2, 3), dtype=float32)"


def test_methods_are_the_functions_of_their_names():
    x = singe.tensor([[0.3, 1.7], [2.5, 0.9]])
    names = {name for name in vars(Methods) if not name.startswith("_")}
    names -= {
        "T",
        "mT",
        "at",
        "to",
        "to_device",
        "backward",
        "require_grad",
    }  # which have no function
    for name in names - {"astype", "reshape", "squeeze", "swapaxes"}:
        assert getattr(x, name)().tolist() == getattr(singe, name)(x).tolist(), name
    assert x[None].squeeze(0).swapaxes(0, 1).tolist() == x.T.tolist()
