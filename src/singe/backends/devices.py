"""The table of devices, and which one is the default."""

import os

from singe.backends import tracing
from singe.backends.cpu import CpuBackend
from singe.backends.reference import NumpyBackend
from singe.core.backend import Backend
from singe.core.errors import DeviceError

_BACKENDS: dict[str, Backend] = {"cpu": CpuBackend(), "numpy": NumpyBackend()}
_default: Backend | None = None


def devices() -> list[str]:
    """The names of the devices that work on this machine."""
    return list(_BACKENDS)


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
    return backend_of(device)


def _named(device: str, role: str) -> Backend:
    if not isinstance(device, str) or device not in _BACKENDS:
        raise DeviceError(f"unknown {role} {device!r}. Use one of: {', '.join(devices())}.")
    return _BACKENDS[device]
