"""The table of devices, and which one is the default."""

import os
import re
from types import ModuleType

from singe.backends.cpu import CpuBackend
from singe.backends.numpy import NumpyBackend
from singe.core.backend import Backend
from singe.core.errors import DeviceError
from singe.graph import tracing

NAMES = ("cpu", "numpy", "torch", "cuda", "torch:cuda:N", "torch:mps")
"""What may be asked for, for messages. Finding out what works would import PyTorch."""

_CUDA = re.compile(r"(?:torch:)?cuda(?::([0-9]+))?")
_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "numpy": NumpyBackend()}
"""The devices in use, by every name that they were asked for."""
_default: Backend | None = None


def devices() -> list[str]:
    """The names of the devices that work on this machine. This imports PyTorch, if it is there."""
    try:
        return ["cpu", "numpy", *_pytorch("torch").available()]
    except DeviceError:
        return ["cpu", "numpy"]


def set_default_device(device: str) -> None:
    """Choose where tensors are made when no device is named. This overrides `SINGE_DEVICE`."""
    global _default
    _default = _named(device, "device")


def backend_of(device: str | None) -> Backend:
    """The backend that holds a device's tensors. None means the default device."""
    if device is not None:
        return _named(device, "device")
    return _default or _named(os.environ.get("SINGE_DEVICE") or "cpu", "SINGE_DEVICE")


def backend_for_new(device: str | None) -> Backend:
    """Where to make a tensor: inside a function being compiled, in its graph by default."""
    trace = tracing.thread.trace
    if trace is not None and (device is None or backend_of(device) is trace.target):
        return trace
    return (tracing.thread.home if device is None else None) or backend_of(device)


def _named(device: str, role: str) -> Backend:
    if isinstance(device, str) and device in _BACKENDS:
        return _BACKENDS[device]
    name = _torch_name(device) if isinstance(device, str) else None
    if name is None:
        raise DeviceError(f"unknown {role} {device!r}. Use one of: {', '.join(NAMES)}.")
    # Of two threads that open a device at once, both get the backend of the first.
    backend = _BACKENDS.setdefault(name, _pytorch(device).open_device(name))
    return _BACKENDS.setdefault(device, backend)


def _torch_name(device: str) -> str | None:
    """The one name that tensors report for a PyTorch device, or None if this isn't one."""
    if cuda := _CUDA.fullmatch(device):
        return f"torch:cuda:{int(cuda[1] or 0)}"
    return {"torch": "torch", "torch:cpu": "torch", "torch:mps": "torch:mps"}.get(device)


def _pytorch(device: str) -> ModuleType:
    try:
        import torch  # noqa: F401
    except (ImportError, OSError) as error:
        raise DeviceError(
            f"the device {device!r} needs PyTorch, which cannot be imported ({error}). "
            "Install singe's torch extra, or PyTorch itself: pip install torch."
        ) from error
    from singe.backends import torch as backend

    return backend
