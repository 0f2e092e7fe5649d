"""Each primitive on stand-ins for GPUs, which hold no values."""

import pytest
import torch
from backends.pretend_cuda import needs_the_host, tensors_in
from backends.test_primitives import BACKEND_OPS, CALLS, run
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from singe.backends.torch.backend import TorchBackend
from singe.core import dtypes


class NoFloat64OffTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and result.dtype == torch.float64:
            assert result.device.type == "cpu", function
        return result


@pytest.mark.parametrize("op", BACKEND_OPS)
def test_a_device_without_float64_leaves_only_that_on_the_host(op):
    """The stand-in for a GPU holds no values, so this also shows that no primitive reads any."""
    backend = TorchBackend("torch:mps", torch.device("meta"), has_float64=False)
    kinds = {(call.dtype, *(x.dtype for x in call.inputs)): call for call in [*CALLS[op]()][::-1]}
    with FakeTensorMode(allow_non_fake_inputs=True), NoFloat64OffTheHost():
        for call in kinds.values():
            result = run(backend, op, call)
            assert result.device.type == ("cpu" if call.dtype is dtypes.float64 else "meta")
            assert result.shape == call.shape


class NothingFromTheHost(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert not needs_the_host(function), function
        result = function(*args, **(kwargs or {}))
        assert all(x.is_meta for x in tensors_in((args, kwargs, result))), function
        return result


@pytest.mark.parametrize("op", BACKEND_OPS)
def test_a_primitive_can_be_captured(op):
    """A capture allows no wait for the device, and no copy to it, not even of a scalar."""
    backend = TorchBackend("torch:cuda:0", torch.device("meta"))
    kinds = {
        (call.dtype, call.shape, repr(call.attrs), *(x.dtype for x in call.inputs)): call
        for call in CALLS[op]()
    }
    for call in kinds.values():
        inputs = [backend.from_numpy(x) for x in call.inputs]
        with NothingFromTheHost():
            assert backend.run(op, inputs, call.shape, call.dtype, call.attrs).shape == call.shape
