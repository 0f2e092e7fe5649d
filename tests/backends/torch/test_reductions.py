"""The reductions that differ on a GPU, run on the CPU while PyTorch's calls are watched."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import singe
from singe.backends import devices
from singe.backends.torch.backend import TorchBackend
from singe.core.errors import SingeError

aten = torch.ops.aten


def pretend_to_have(device, monkeypatch, **options):
    backend = TorchBackend(device, torch.device("cpu"), **options)
    monkeypatch.setitem(devices._BACKENDS, device, backend)
    singe.set_default_device(device)


class ZeroForInt64Extremes(TorchDispatchMode):
    """What PyTorch 2.13 gives on an Apple GPU for short inputs."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_extreme = function.overloadpacket in (aten.amax, aten.amin, aten.max, aten.min)
        return torch.zeros_like(result) if is_extreme and args[0].dtype == torch.int64 else result


@pytest.fixture
def mps(monkeypatch):
    pretend_to_have("torch:mps", monkeypatch, has_float64=False)
    with ZeroForInt64Extremes():
        yield


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin"])
def test_extremes_and_their_places_on_mps(mps, name, axis):
    rng = np.random.default_rng(0)
    edges = [-(2**63), 2**63 - 1, -(2**32), 2**32, -(2**31) - 1, -(2**31), 2**31 - 1, 2**31, -1, 1]
    wide = rng.integers(-(2**33), 2**33, (9, 11))
    for x in (rng.choice(edges, (40, 2)), wide, -abs(wide), wide.astype(np.float32)):
        found = getattr(singe, name)(singe.tensor(x), axis=axis)
        np.testing.assert_array_equal(found.numpy(), getattr(np, name)(x, axis), strict=True)


def test_a_bad_index_is_quoted_on_mps(mps):
    with pytest.raises(SingeError, match="77"):
        singe.take(singe.ones(3), singe.tensor([1, 77]))


class Copies(TorchDispatchMode):
    """Adds up the bytes that CUDA would allocate, with the copy that a widening sum makes."""

    bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if function.overloadpacket is aten.sum and args[0].dtype != result.dtype == torch.float64:
            self.bytes += 8 * args[0].numel()
        if not function.is_view:
            self.bytes += result.nbytes
        return result


@pytest.mark.parametrize("dtype", [singe.float32, singe.float16, singe.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((100_003,), (0,)),
        ((999, 3, 50), (0,)),
        ((9, 3, 7, 11, 13), (0, 2, 3, 4)),
        ((500, 60), (1,)),
    ],
    ids=str,
)
def test_a_sum_on_cuda_is_accurate_and_copies_no_input(monkeypatch, dtype, shape, axes):
    pretend_to_have("torch:cuda:0", monkeypatch)
    x = singe.tensor(np.random.default_rng(0).random(shape[::-1]), dtype)
    x = singe.permute_dims(x, range(x.ndim)[::-1])
    with Copies() as copies:
        total = x.sum(axes)
    assert copies.bytes < x.size / 2
    exact = x.numpy().astype(np.float64).sum(axes)
    np.testing.assert_allclose(total.numpy().astype(np.float64), exact, 2 * singe.finfo(dtype).eps)


def test_a_long_sum_on_cuda_keeps_what_float32_would_lose(monkeypatch):
    pretend_to_have("torch:cuda:0", monkeypatch)
    x = np.concatenate([np.full(640, 2.0**40), np.ones(640), np.full(640, -(2.0**40))])
    assert singe.tensor(x, singe.float32).sum().item() == math.fsum(x) == 640


def test_a_sum_of_nothing_on_cuda_is_zero(monkeypatch):
    pretend_to_have("torch:cuda:0", monkeypatch)
    assert singe.ones((0, 100, 2)).sum((0, 1)).tolist() == [0, 0]
