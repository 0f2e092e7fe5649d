"""Adam and AdamW."""

import math
from typing import NamedTuple

from singe.core.errors import ArgumentError
from singe.optim.elementwise import elementwise
from singe.optim.rule import Rule
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic, creation, functions


class Moments(NamedTuple):
    exp_avg: Tensor
    exp_avg_sq: Tensor
    max_exp_avg_sq: Tensor | None = None


class Adam(Rule):
    """Adam as in PyTorch. `weight_decay` is added to the gradient."""

    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    amsgrad: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        self._require_non_negative("eps", "weight_decay")
        require_betas(type(self).__name__, "betas", self.betas)

    def init_state(self, param: Tensor) -> Moments:
        greatest = creation.zeros_like(param) if self.amsgrad else None
        return Moments(creation.zeros_like(param), creation.zeros_like(param), greatest)

    @elementwise
    def update(
        self, param: Tensor, grad: Tensor, state: Moments, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Moments]:
        grad = -grad if self.maximize else grad
        if self.weight_decay:
            param, grad = self._decayed(param, grad, lr)
        beta1, beta2 = self.betas
        mean = beta1 * state.exp_avg + (1 - beta1) * grad
        square = beta2 * state.exp_avg_sq + (1 - beta2) * grad * grad
        greatest = state.max_exp_avg_sq
        if greatest is not None:
            greatest = arithmetic.maximum(greatest, square)
        count = step.astype(param.dtype)
        # Apply the bias corrections to scalars, leaving one root and one division per element.
        rate = lr / _bias_correction(beta1, count)
        root = (square if greatest is None else greatest).sqrt()
        spread = root * (1 / _bias_correction(beta2, count).sqrt())
        return param - rate * mean / (spread + self.eps), Moments(mean, square, greatest)

    def _decayed(self, param: Tensor, grad: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return param, grad + self.weight_decay * param


class AdamW(Adam):
    """Adam with decoupled weight decay, by `lr * weight_decay` per step as in PyTorch."""

    weight_decay: float = 1e-2

    def _decayed(self, param: Tensor, grad: Tensor, lr: Tensor) -> tuple[Tensor, Tensor]:
        return param * (1 - lr * self.weight_decay), grad


def require_betas(name: str, field: str, betas: tuple[float, float]) -> None:
    if not all(0 <= beta < 1 for beta in betas):
        raise ArgumentError(f"{name}: {field} must be in [0, 1), got {betas}.")


def _bias_correction(beta: float, count: Tensor) -> Tensor:
    """1 - beta ** count, without the cancellation that would cost float32 three digits."""
    return -functions.expm1(count * (math.log(beta) if beta else -math.inf))
