"""Naming the PyTorch devices, and living beside PyTorch."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch

import singe
from singe import nn
from singe.backends import devices


@pytest.fixture(autouse=True)
def _forget_devices_afterwards(monkeypatch):
    monkeypatch.setattr(devices, "_BACKENDS", dict(devices._BACKENDS))


@pytest.fixture
def none_opened(monkeypatch):
    builtin = {name: devices.backend_of(name) for name in ("cpu", "numpy")}
    monkeypatch.setattr(devices, "_BACKENDS", builtin)


def pretend_gpus(monkeypatch, count):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)


def test_every_listed_device_works_under_its_name():
    assert singe.devices()[:3] == ["cpu", "numpy", "torch"]
    for device in singe.devices():
        x = singe.ones(2, device=device) + 1
        assert (x.device, x.tolist()) == (device, [2, 2])


def test_aliases_are_one_backend_with_one_name(none_opened, monkeypatch):
    pretend_gpus(monkeypatch, 2)
    assert singe.devices() == ["cpu", "numpy", "torch", "torch:cuda:0", "torch:cuda:1"]
    for name, aliases in {
        "torch": ["torch:cpu"],
        "torch:cuda:0": ["cuda", "cuda:0", "torch:cuda"],
        "torch:cuda:1": ["cuda:1"],
    }.items():
        (backend,) = {devices.backend_of(alias) for alias in [*aliases, name]}
        assert backend.device == name


@pytest.mark.parametrize(
    ("gpus", "device", "message"),
    [
        (0, "cuda", "finds no NVIDIA GPU"),
        (2, "torch:cuda:2", "numbered from 0, and PyTorch finds 2"),
        (0, "torch:mps", "MPS|Apple GPU"),
        (1, "torch:cuda:-1", "unknown device"),
        (1, "torch:tpu", "unknown device 'torch:tpu'.*torch:mps"),
    ],
)
def test_a_missing_gpu_names_the_cause(gpus, device, message, none_opened, monkeypatch):
    pretend_gpus(monkeypatch, gpus)
    with pytest.raises(singe.SingeError, match=message):
        singe.ones(1, device=device)


def test_a_build_without_cuda_is_named(none_opened, monkeypatch):
    pretend_gpus(monkeypatch, 0)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    with pytest.raises(singe.SingeError, match="built without CUDA"):
        singe.set_default_device("cuda")


def test_a_missing_pytorch_names_the_extra(none_opened, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    assert singe.devices() == ["cpu", "numpy"]
    for device in ("torch", "cuda"):
        with pytest.raises(singe.SingeError, match="torch extra"):
            singe.ones(1, device=device)


SCRIPT = """
import contextlib, sys, singe
singe.ones(2).sum().item()
with contextlib.suppress(singe.SingeError):
    singe.ones(1, device="gpu")
assert "torch" not in sys.modules

import torch
def settings():
    return (
        torch.is_grad_enabled(), torch.get_num_threads(), torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(), torch.get_rng_state().tolist(),
    )
before = settings()
x = singe.random.normal((3, 3), device="torch").require_grad()
y = (x @ x).sum()
assert not y.backward()[x]._data.requires_grad and not y._data.requires_grad
assert settings() == before
"""


def test_pytorch_is_imported_late_and_left_as_it_is():
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_callers_pytorch_modes_change_no_result(backend):
    def compute():
        singe.seed(0)
        x = singe.random.normal((1, 2, 5, 5), device=backend.device).require_grad()
        y = nn.conv2d(x @ x, x[:, :, :2, :2])
        return y.sum().backward()[x].numpy()

    expected = compute()
    with torch.autocast(backend._place.type), torch.inference_mode(), torch.device("meta"):
        found = compute()
    np.testing.assert_array_equal(found, expected, strict=True)


def test_memory_shared_with_the_cpu_device_survives_a_donation_there():
    grow = singe.jit(lambda x: x + 1, donate="x")
    result = grow(singe.zeros(4096))
    moved = result.to("torch")
    grow(grow(result))
    grow(grow(moved.to("cpu")))
    assert set(moved.tolist()) == {1}


def test_a_tensor_is_pickled_with_its_device(backend):
    x = pickle.loads(pickle.dumps(singe.tensor([1.5], singe.bfloat16, backend.device)))
    assert (x.device, x.dtype, x.tolist()) == (backend.device, singe.bfloat16, [1.5])
