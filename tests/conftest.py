import os
import signal

import pytest
import torch
from support.modes import MODES

import singe
from singe.backends import devices
from singe.compiler import target

# Tests run side by side, and PyTorch's idle threads would spin on the other workers' cores.
torch.set_num_threads(1)
# A shell's background jobs ignore Ctrl-C, and so would the processes that tests interrupt.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests compile from nothing, and leave the user's cache and default device alone."""
    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SINGE_CACHE", str(shared / "cache"))
        patch.delenv("SINGE_DEVICE", raising=False)
        yield


@pytest.fixture(autouse=True)
def _fresh_state(monkeypatch):
    monkeypatch.setattr(devices, "_default", None)
    singe.set_default_dtype(singe.float32)
    singe.seed(0)


@pytest.fixture(params=MODES, ids=str)
def mode(request):
    """Each device, compiled and not, as the default device."""
    singe.set_default_device(request.param.device)
    return request.param


@pytest.fixture(params=[4, 8, 16], ids="{}-lanes".format)
def lanes(request, monkeypatch):
    """Code for NEON's, AVX2's and AVX-512's vectors. LLVM splits those that this CPU lacks."""
    registers = 16 if request.param == 8 else 32
    chosen = target.host()._replace(lanes=request.param, registers=registers)
    monkeypatch.setattr(devices.backend_of("cpu"), "target", chosen)
    return request.param
