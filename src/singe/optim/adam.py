"""Adam."""

import math
from typing import NamedTuple

from singe.core.errors import ArgumentError
from singe.optim.rule import Rule
from singe.tensor import creation, functions
from singe.tensor.base import Tensor


class Moments(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor


class Adam(Rule):
    """Adam as in PyTorch. `weight_decay` is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0

    def __post_init__(self) -> None:
        self._require_non_negative("lr", "eps", "weight_decay")
        if not all(0 <= beta < 1 for beta in self.betas):
            raise ArgumentError(
                f"{type(self).__name__}: betas must be in [0, 1), got {self.betas}."
            )

    def init_state(self, param: Tensor) -> Moments:
        return Moments(creation.zeros_like(param), creation.zeros_like(param))

    def update(
        self, param: Tensor, grad: Tensor, state: Moments, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Moments]:
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        beta1, beta2 = self.betas
        mean = beta1 * state.exp_avg + (1 - beta1) * grad
        square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
        count = step.astype(param.dtype)
        # The corrections stay with the scalars, leaving one root and one division an element.
        rate = lr / _bias_correction(beta1, count)
        spread = square.sqrt() * (1 / _bias_correction(beta2, count).sqrt())
        return param - rate * mean / (spread + self.eps), Moments(mean, square)


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta ** count, without the cancellation that would cost float32 three digits."""
    return -functions.expm1(count * (math.log(beta) if beta else -math.inf))
