"""Adagrad."""

from singe.optim.elementwise import elementwise
from singe.optim.rule import Rate, Rule
from singe.tensor.base import Tensor
from singe.tensor.ops import creation


class Adagrad(Rule):
    """Adagrad as in PyTorch. The state is the sum of all squared gradients."""

    lr: Rate = 1e-2
    lr_decay: float = 0.0
    weight_decay: float = 0.0
    initial_accumulator_value: float = 0.0
    eps: float = 1e-10
    maximize: bool = False

    def __post_init__(self) -> None:
        self._require_non_negative("lr_decay", "weight_decay", "initial_accumulator_value", "eps")

    def init_state(self, param: Tensor) -> Tensor:
        return creation.full_like(param, self.initial_accumulator_value)

    @elementwise
    def update(
        self, param: Tensor, grad: Tensor, state: Tensor, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor]:
        grad = -grad if self.maximize else grad
        if self.weight_decay:
            grad = grad + self.weight_decay * param
        if self.lr_decay:
            lr = lr / (1 + (step - 1).astype(lr.dtype) * self.lr_decay)
        total = state + grad * grad
        return param - lr * grad / (total.sqrt() + self.eps), total
