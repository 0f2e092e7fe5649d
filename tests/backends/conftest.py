import types

import pytest
from support.optional import HAS_TORCH, torch

import singe
from singe.backends import devices

if HAS_TORCH:
    from backends.pretend_cuda import PretendCuda

    from singe.backends.torch import cuda
    from singe.backends.torch.backend import TorchBackend

GPU = "torch:cuda:0"


def require(device, monkeypatch):
    if device not in singe.devices():
        pytest.skip(f"there is no {device}")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def install(device, place, monkeypatch):
    """A new backend that records graphs, as the default device."""
    backend = TorchBackend(device, place, recorder=cuda.Recorder(place))
    monkeypatch.setitem(devices._BACKENDS, device, backend)
    singe.set_default_device(device)
    return backend


@pytest.fixture(params=["torch", GPU, "torch:mps"])
def backend(request, monkeypatch):
    """Each PyTorch device that this machine has."""
    require(request.param, monkeypatch)
    return devices.backend_of(request.param)


@pytest.fixture
def pretend(monkeypatch):
    """The stand-in for `torch.cuda`, on which `torch` now records its programs."""
    stand_in = PretendCuda()
    monkeypatch.setattr(cuda, "torch", types.SimpleNamespace(cuda=stand_in))
    install("torch", torch.device("cpu"), monkeypatch)
    yield stand_in
    assert not stand_in.is_capturing and not stand_in.destroyed_during_a_capture
    assert stand_in.current_stream() is stand_in.default_stream()


@pytest.fixture
def gpu(monkeypatch):
    require(GPU, monkeypatch)
    install(GPU, torch.device("cuda:0"), monkeypatch)


@pytest.fixture(params=["pretend", "gpu"])
def launches(request, monkeypatch):
    """A list that grows with every launch of a graph, on the stand-in and on a GPU."""
    request.getfixturevalue(request.param)
    log, record = [], cuda.Recorder.record

    def spy(self, work):
        launch = record(self, work)
        return lambda: log.append(launch())

    monkeypatch.setattr(cuda.Recorder, "record", spy)
    return log
