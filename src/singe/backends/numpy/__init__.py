"""The `numpy` device: every primitive in plain NumPy, as the reference for the others."""

from singe.backends.numpy.backend import NumpyBackend

__all__ = ["NumpyBackend"]
