"""The update rule and the schedule of a table model."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from typing import Any, Self

from singe import optim
from singe.core import tree
from singe.optim.adam import Moments
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic
from singe.transforms.vmap import vmap


class StackedMuon(optim.Muon):
    """Muon for each member of a stack on its own."""

    def update(
        self, param: Tensor, grad: Tensor, state: Tensor | Moments, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor | Moments]:
        update = functools.partial(super().update, lr=lr, step=step)
        return (update if self.adamw else vmap(update))(param, grad, state)


class Triangle(optim.Schedule, tree.Branch):
    """A rate that rises to `peak` in a twentieth of `total` updates, and then falls to zero.

    Unlike those of other schedules, its numbers are inputs of a compiled step. So tables of
    different lengths share one program.
    """

    peak: float
    total: float

    def rate(self, step: Tensor) -> Operand:
        rising, falling = 20 * (step + 1) / self.total, (1 - step / self.total) / 0.95
        return self.peak * arithmetic.clip(arithmetic.minimum(rising, falling), 0, 1)

    def _key(self) -> Hashable:
        """Traced numbers have no values to compare."""
        return tuple(id(x) if isinstance(x, Tensor) else x for x in (self.peak, self.total))

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return None, {"peak": self.peak, "total": self.total}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(children)
        return self
