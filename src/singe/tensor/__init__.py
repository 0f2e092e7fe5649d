"""`Tensor`, checked ops with their gradient rules, autodiff, random numbers and `jit`."""

# The class and the op modules need each other; loading the class first resolves the cycle.
from singe.tensor.base import Tensor

__all__ = ["Tensor"]
