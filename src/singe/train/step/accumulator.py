"""Accumulates the gradients of several batches for one update."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Self

from singe.core import dtypes
from singe.module import Module
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, creation, logic
from singe.transforms.jit.flatten import Flattenable, attributes_of


class Accumulator(Flattenable):
    """Summed gradients and their total count. Accumulators are added, and divided at the end."""

    sums: dict[str, Tensor]
    """By parameter path: the sum over batches of the mean gradient times the batch's count."""
    count: Tensor

    def __init__(self, sums: Mapping[str, Tensor], count: Tensor) -> None:
        attributes_of(self).update(sums=dict(sums), count=count)

    @classmethod
    def of(cls, model: Module, grads: Gradients, count: Operand, like: Tensor) -> Self:
        """The accumulator for one batch. The count takes its dtype and device from `like`."""
        weight = creation.tensor(count, dtypes.widened(like.dtype), like.device)
        sums = {}
        for path, param in model.parameters().items():
            if not param.frozen and param in grads:
                grad = conversion.widen(grads[param].detach())
                sums[path] = grad * weight.astype(grad.dtype).to(grad.device)
        return cls(sums, weight)

    def __add__(self, other: Accumulator) -> Accumulator:
        sums = dict(self.sums)
        for path, term in other.sums.items():
            sums[path] = sums[path] + term if path in sums else term
        return Accumulator(sums, self.count + other.count)

    def mean(self, model: Module) -> Gradients:
        """The mean gradients, or zeros if the count is 0."""
        params, divisor = model.parameters(), logic.where(self.count == 0, 1, self.count)
        return Gradients(
            {
                params[path].id: total / divisor.astype(total.dtype).to(total.device)
                for path, total in self.sums.items()
            }
        )

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return None, {"sums": self.sums, "count": self.count}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(**children)
