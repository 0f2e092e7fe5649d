"""Stochastic gradient descent."""

from singe.core.errors import ArgumentError
from singe.optim.elementwise import elementwise
from singe.optim.rule import Rule
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic


class SGD(Rule):
    """Gradient descent with momentum. As in PyTorch, the velocity excludes the learning rate."""

    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0
    maximize: bool = False

    def __post_init__(self) -> None:
        self._require_non_negative("momentum", "weight_decay")
        if self.nesterov and (not self.momentum or self.dampening):
            raise ArgumentError("SGD: nesterov needs momentum, and no dampening.")

    def init_state(self, param: Tensor) -> Tensor | None:
        return creation.zeros_like(param) if self.momentum else None

    @elementwise
    def update(
        self, param: Tensor, grad: Tensor, state: Tensor | None, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        grad = -grad if self.maximize else grad
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if state is None:
            return param - lr * grad, None
        # PyTorch doesn't dampen the first gradient.
        push = logic.where(step == 1, grad, (1 - self.dampening) * grad) if self.dampening else grad
        velocity = self.momentum * state + push
        direction = grad + self.momentum * velocity if self.nesterov else velocity
        return param - lr * direction, velocity
