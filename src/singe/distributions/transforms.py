"""The built-in transforms."""

from __future__ import annotations

import math
from typing import Any

from singe.core.errors import ShapeError
from singe.core.ops import Shape
from singe.distributions import constraints
from singe.distributions.base import Values
from singe.distributions.constraints import Constraint
from singe.distributions.transform_base import ComposeTransform, Transform
from singe.distributions.values import float_tensors, sum_last
from singe.graph.free_sizes import same
from singe.nn.activations.functions import logsigmoid
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, functions, logic, movement, typeinfo
from singe.tensor.tape import taped, wrt

__all__ = [
    "AffineTransform",
    "ComposeTransform",
    "ExpTransform",
    "SigmoidTransform",
    "TanhTransform",
    "Transform",
]


class AffineTransform(Transform):
    """loc + scale * x. The last `event_dim` axes make up one value."""

    _always_remembers = True

    def __init__(self, loc: Values, scale: Values, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        name = type(self).__name__
        self._event_dim = checks.integer(name, "event_dim", event_dim, least=0)
        # A number stays one, and takes the type of the tensor that it meets.
        given: dict[str, Any] = {"loc": loc, "scale": scale}
        others = {role: x for role, x in given.items() if type(x) not in (int, float)}
        given |= zip(others, float_tensors(name, **others) if others else (), strict=True)
        self.loc: Tensor | float = given["loc"]
        self.scale: Tensor | float = given["scale"]

    @property
    def domain(self) -> Constraint:
        return constraints.independent(constraints.real, self._event_dim)

    @property
    def codomain(self) -> Constraint:
        return self.domain

    @property
    def sign(self) -> Tensor | int:
        scale = self.scale
        return scale.sign() if isinstance(scale, Tensor) else (scale > 0) - (scale < 0)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        shape = self.forward_shape(x.shape)
        if len(shape) < self._event_dim:
            raise ShapeError(
                f"AffineTransform: shape {shape} has fewer axes than event_dim={self._event_dim}."
            )
        scale = creation.asarray(self.scale, dtype=y.dtype, device=y.device)
        return sum_last(movement.broadcast_to(abs(scale).log(), shape), self._event_dim)

    def forward_shape(self, shape: Shape) -> Shape:
        for x in self._tensors().values():
            shape = checks.broadcast("AffineTransform", shape, x.shape)
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def _expanded(self, shape: Shape) -> Transform:
        smaller = {role: x for role, x in self._tensors().items() if not same(x.shape, shape)}
        changes = {role: movement.broadcast_to(x, shape) for role, x in smaller.items()}
        return self._with(**changes) if changes else self

    def _tensors(self) -> dict[str, Tensor]:
        given = {"loc": self.loc, "scale": self.scale}
        return {role: x for role, x in given.items() if isinstance(x, Tensor)}


class ExpTransform(Transform):
    """exp(x)."""

    codomain = constraints.positive
    sign = 1
    _always_remembers = True

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


class _Squashing(Transform):
    """A map whose results round to their bounds.

    Its slope is computed from x, in both directions. The two then cancel in the gradient of the
    density of a draw, where those from y would be 0 and infinite.
    """

    sign = 1
    _always_remembers = True

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self._log_slope(conversion.widen(x)).astype(x.dtype)

    def _call(self, x: Tensor) -> Tensor:
        return taped(self._squashed(x.detach()), wrt(x, lambda grad, x: grad * self._slope(x), x))

    def _known_inverse(self, y: Tensor, x: Tensor) -> Tensor:
        return taped(x, wrt(y, lambda grad, x: grad / self._slope(x), x))

    def _slope(self, x: Tensor) -> Tensor:
        """Never so small that a gradient of up to 1e9, divided by it, would overflow."""
        x = conversion.widen(x)
        return self._log_slope(x).exp().clip(typeinfo.finfo(x.dtype).smallest_normal ** 0.75)

    def _squashed(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def _log_slope(self, x: Tensor) -> Tensor:
        raise NotImplementedError


def _held(y: Tensor, low: float, high: float) -> Tensor:
    """Clip what is at a bound, or past it by the rounding of a later transform. The rest is NaN."""
    slack = math.sqrt(typeinfo.finfo(y.dtype).eps)
    return logic.where((y < low - slack) | (y > high + slack), math.nan, y.clip(low, high))


class SigmoidTransform(_Squashing):
    """1 / (1 + exp(-x)), kept a rounding error away from 0 and 1."""

    codomain = constraints.unit_interval

    def _squashed(self, x: Tensor) -> Tensor:
        return self._inside(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        y = self._inside(y)
        return y.log() - (-y).log1p()

    def _log_slope(self, x: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)

    def _inside(self, y: Tensor) -> Tensor:
        info = typeinfo.finfo(y.dtype)
        return _held(y, info.smallest_normal, 1 - info.eps)


class TanhTransform(_Squashing):
    """tanh(x). The inverse takes -1 and 1 for the nearest floats inside, and so is finite."""

    codomain = constraints.interval(-1, 1)

    def _squashed(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        bound = 1 - typeinfo.finfo(y.dtype).eps / 2
        return functions.atanh(_held(y, -bound, bound))

    def _log_slope(self, x: Tensor) -> Tensor:
        return math.log(4) + logsigmoid(2 * x) + logsigmoid(-2 * x)
