"""Dropout."""

from singe.module import Module
from singe.tensor import checks, distributions, logic
from singe.tensor.base import Tensor


def dropout(input: Tensor, p: float = 0.5, *, training: bool) -> Tensor:
    """In training, zero each element with probability `p` and scale the rest by 1 / (1 - p)."""
    checks.floats("dropout", input)
    if isinstance(p, Tensor):  # a float argument of a compiled function
        scale = logic.where(p < 1, 1 / (1 - p), 0).astype(input.dtype)
    else:
        scale = 1 / (1 - p) if checks.between("dropout", "p", p, 0, 1) < 1 else 0
    if not training or (not isinstance(p, Tensor) and p == 0):
        return input._again()
    dropped = distributions.bernoulli(input.shape, p, device=input.device)
    return logic.where(dropped, 0, input * scale)


class Dropout(Module):
    """`dropout` as a layer, which does nothing in inference mode."""

    def __init__(self, p: float = 0.5) -> None:
        self.p = checks.between("Dropout", "p", p, 0, 1)

    def forward(self, input: Tensor) -> Tensor:
        return dropout(input, self.p, training=self.training)
