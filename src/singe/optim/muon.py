"""Muon: momentum, made nearly orthogonal by Newton-Schulz iterations."""

import math
from typing import Literal

from singe.optim.adam import AdamW, Moments, require_betas
from singe.optim.rule import Rule
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic, creation, norms


class Muon(Rule):
    """Muon as in PyTorch, extended from matrices to a whole model.

    A parameter with more axes, such as a convolution's weight, is flattened to a matrix after its
    first axis. Vectors, scalars and groups with `adamw=True` use AdamW, with the `adamw_` settings
    and the same `weight_decay`.
    """

    weight_decay: float = 0.1
    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.7750, 2.0315)
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: Literal["original", "match_rms_adamw"] | None = None
    adamw: bool = False
    adamw_lr_scale: float = 1.0
    adamw_betas: tuple[float, float] = (0.9, 0.999)
    adamw_eps: float = 1e-8

    def __post_init__(self) -> None:
        name = type(self).__name__
        self._require_non_negative("weight_decay", "eps", "adamw_lr_scale", "adamw_eps")
        checks.between(name, "momentum", self.momentum, 0, 1)
        checks.between(name, "ns_steps", self.ns_steps, 0, 99)
        require_betas(name, "adamw_betas", self.adamw_betas)

    def init_state(self, param: Tensor) -> Tensor | Moments:
        if self.adamw or param.ndim < 2 or not param.size:
            return self._fallback().init_state(param)
        return creation.zeros_like(param)

    def update(
        self, param: Tensor, grad: Tensor, state: Tensor | Moments, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor | Moments]:
        if isinstance(state, Moments):
            rate = lr * self.adamw_lr_scale
            return self._fallback().update(param, grad, state, lr=rate, step=step)
        mean = self.momentum * state + (1 - self.momentum) * grad
        direction = self.momentum * mean + (1 - self.momentum) * grad if self.nesterov else mean
        matrix = self._orthogonalized(direction.reshape(len(param), -1))
        if self.weight_decay:
            param = param * (1 - lr * self.weight_decay)
        return param - lr * self._gain(*matrix.shape) * matrix.reshape(param.shape), mean

    def _orthogonalized(self, matrix: Tensor) -> Tensor:
        """The matrix with its singular values brought near 1.

        PyTorch iterates in bfloat16 for speed on a GPU. Here that would only lose digits.
        """
        a, b, c = self.ns_coefficients
        is_tall = matrix.shape[0] > matrix.shape[1]
        x = matrix.mT if is_tall else matrix  # for the smaller Gram matrix
        factor = norms.safe_factor(x, (0, 1))
        x = x * factor
        x = x / arithmetic.maximum((x * x).sum().sqrt(), self.eps * factor)
        for _ in range(self.ns_steps):
            gram = x @ x.mT
            x = a * x + (b * gram + c * (gram @ gram)) @ x
        return x.mT if is_tall else x

    def _gain(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        return math.sqrt(max(1, rows / columns))

    def _fallback(self) -> AdamW:
        return AdamW(betas=self.adamw_betas, eps=self.adamw_eps, weight_decay=self.weight_decay)
