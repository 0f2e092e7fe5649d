"""`Tensor`, checked ops with their gradient rules, autodiff and random numbers."""

# Ops need the class, and its methods need ops. Importing these two adds the methods.
from singe.tensor import methods, operators  # noqa: F401
from singe.tensor.base import Tensor

__all__ = ["Tensor"]
