"""Which devices PyTorch can reach on this machine."""

import os

import torch

from singe.backends.torch.backend import TorchBackend
from singe.backends.torch.cuda import Recorder
from singe.core.errors import ArgumentError, DeviceError


def available() -> list[str]:
    gpus = [f"torch:cuda:{index}" for index in range(_cuda_count())]
    return ["torch", *gpus, *(["torch:mps"] if torch.backends.mps.is_available() else [])]


def open_device(name: str) -> TorchBackend:
    """A backend for `torch`, `torch:mps` or `torch:cuda:N`."""
    place = name.partition(":")[2] or "cpu"
    if name not in available():
        cause = _why_no_mps() if place == "mps" else _why_no_cuda()
        raise DeviceError(f"the device {name!r} is not available: {cause}.")
    where = torch.device(place)
    recorder = Recorder(where) if where.type == "cuda" and _wants_graphs() else None
    return TorchBackend(name, where, has_float64=place != "mps", recorder=recorder)


def _wants_graphs() -> bool:
    choice = os.environ.get("SINGE_CUDA_GRAPHS", "").strip()
    if choice not in ("", "0", "1"):
        raise ArgumentError(f"SINGE_CUDA_GRAPHS must be 0, 1 or unset, got {choice!r}.")
    return choice != "0"


def _cuda_count() -> int:
    return int(torch.cuda.device_count()) if torch.cuda.is_available() else 0


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build"
    if count := _cuda_count():
        return f"GPUs are numbered from 0, and PyTorch finds {count}"
    return "PyTorch finds no NVIDIA GPU. Check the driver and CUDA_VISIBLE_DEVICES"


def _why_no_mps() -> str:
    if not torch.backends.mps.is_built():
        return f"PyTorch {torch.__version__} was built without MPS, which needs a Mac"
    return "PyTorch finds no Apple GPU that this version of macOS lets it use"
