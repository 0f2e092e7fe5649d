"""Random tensors, drawn from the calling thread's stream. `singe.seed` restarts it."""

from singe.tensor.random.sampling import (
    bernoulli,
    categorical,
    normal,
    permutation,
    randint,
    uniform,
)
from singe.tensor.random.stream import set_state, state

__all__ = [
    "bernoulli",
    "categorical",
    "normal",
    "permutation",
    "randint",
    "set_state",
    "state",
    "uniform",
]
