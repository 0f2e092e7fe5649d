"""The `cpu` device."""

from singe.backends.reference import NumpyBackend


class CpuBackend(NumpyBackend):
    device = "cpu"
