"""RMSprop."""

from typing import NamedTuple

from singe.optim.elementwise import elementwise
from singe.optim.rule import Rate, Rule
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class Averages(NamedTuple):
    square_avg: Tensor
    grad_avg: Tensor | None
    momentum_buffer: Tensor | None


class RMSprop(Rule):
    """RMSprop as in PyTorch: `eps` is added after the root, and the average starts at zero."""

    lr: Rate = 1e-2
    alpha: float = 0.99
    eps: float = 1e-8
    weight_decay: float = 0.0
    momentum: float = 0.0
    centered: bool = False
    maximize: bool = False

    def __post_init__(self) -> None:
        self._require_non_negative("eps", "weight_decay", "momentum")
        checks.between(type(self).__name__, "alpha", self.alpha, 0, 1)

    def init_state(self, param: Tensor) -> Averages:
        return Averages(
            creation.zeros_like(param),
            creation.zeros_like(param) if self.centered else None,
            creation.zeros_like(param) if self.momentum else None,
        )

    @elementwise
    def update(
        self, param: Tensor, grad: Tensor, state: Averages, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Averages]:
        grad = -grad if self.maximize else grad
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        square, mean, velocity = state
        variance = square = self.alpha * square + (1 - self.alpha) * grad * grad
        if mean is not None:
            mean = self.alpha * mean + (1 - self.alpha) * grad
            variance = square - mean * mean
        direction = grad / (variance.sqrt() + self.eps)
        if velocity is not None:
            direction = velocity = self.momentum * velocity + direction
        return param - lr * direction, Averages(square, mean, velocity)
