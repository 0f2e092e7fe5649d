import numpy as np
import pytest
import torch

import singe
from singe import nn
from singe.nn import init

SHAPE = (150, 40, 3, 2)
QUANTILES = [0.02, 0.25, 0.5, 0.75, 0.98]


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("uniform", ()),
        ("uniform", (-3, 5)),
        ("normal", (2, 0.3)),
        ("trunc_normal", ()),
        ("trunc_normal", (0, 0.02)),
        ("trunc_normal", (1, 2, 0.5, 1.2)),
        ("trunc_normal", (0, 1, -2.9, -1.5)),
        ("constant", (0.7,)),
        ("ones", ()),
        ("zeros", ()),
        ("xavier_uniform", (3,)),
        ("xavier_normal", ()),
        ("kaiming_uniform", (2.2,)),
        ("kaiming_normal", ()),
        ("kaiming_normal", (0, "fan_out", "tanh")),
        ("orthogonal", (2,)),
    ],
)
def test_values_are_distributed_as_pytorchs(name, settings):
    torch.manual_seed(0)
    expected = getattr(torch.nn.init, f"{name}_")(torch.empty(SHAPE), *settings).numpy()
    values = getattr(init, name)(nn.Param(singe.zeros(SHAPE)), *settings)
    assert (values.shape, values.dtype, values.tracked) == (SHAPE, singe.float32, False)
    found, wanted = (np.quantile(x, QUANTILES) for x in (values.numpy(), expected))
    np.testing.assert_allclose(found, wanted, rtol=1e-6, atol=0.06 * expected.std())


@pytest.mark.parametrize("name", sorted(set(init.__all__) - {"calculate_gain", "constant"}))
@pytest.mark.parametrize("shape", [(3, 2), (0, 2), (2, 0)], ids=str)
def test_type_and_device_are_kept(name, shape):
    values = getattr(init, name)(singe.zeros(shape, dtype=singe.float16, device="numpy"))
    assert (values.shape, values.dtype, values.device) == (shape, singe.float16, "numpy")


def test_a_remote_tail_is_sampled_too():
    values = init.trunc_normal(singe.zeros(2000), a=20, b=np.inf).numpy()
    assert values.min() >= 20
    assert values.mean() - 20 == pytest.approx(1 / 20, rel=0.1)


@pytest.mark.parametrize("shape", [(7, 3), (3, 7), (4, 2, 3)])
def test_orthogonal_rows_or_columns(shape):
    matrix = init.orthogonal(singe.zeros(shape), gain=2).numpy().reshape(shape[0], -1)
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-6)


def test_orthogonal_prefers_no_sign():
    corners = [init.orthogonal(singe.zeros((3, 3)))[0, 0].item() for _ in range(20)]
    assert min(corners) < 0 < max(corners)


def test_eye():
    assert init.eye(singe.zeros((2, 3))).tolist() == [[1, 0, 0], [0, 1, 0]]


def test_gains():
    names = ["linear", "conv2d", "conv_transpose1d", "sigmoid", "tanh", "relu", "selu"]
    for settings in [*zip(names), ("leaky_relu",), ("leaky_relu", 0.3)]:
        assert init.calculate_gain(*settings) == torch.nn.init.calculate_gain(*settings)
