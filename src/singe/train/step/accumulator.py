"""Accumulates the gradients of several batches for one update."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from typing import Any, Self

from singe.core import dtypes
from singe.module import Module
from singe.tensor.autodiff import used_rows
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import conversion, creation, logic
from singe.transforms.jit.flatten import Flattenable, attributes_of


class Accumulator(Flattenable):
    """Summed gradients and their total count. Accumulators are added, and divided at the end."""

    sums: dict[str, Tensor]
    """By parameter path: the sum over batches of the mean gradient times the batch's count."""
    count: Tensor
    uses: dict[str, Tensor]
    """For each sparse gradient, by path: a number for each row, which is 0 if it was not used."""

    def __init__(
        self, sums: Mapping[str, Tensor], count: Tensor, uses: Mapping[str, Tensor] | None = None
    ) -> None:
        attributes_of(self).update(sums=dict(sums), count=count, uses=dict(uses or {}))

    @classmethod
    def of(cls, model: Module, grads: Gradients, count: Operand, like: Tensor) -> Self:
        """The accumulator for one batch. The count takes its dtype and device from `like`."""
        weight = creation.tensor(count, dtypes.widened(like.dtype), like.device)
        sums, uses, row_counts = {}, {}, grads._row_counts()
        for path, param in model.parameters().items():
            if not param.frozen and param in grads:
                grad = conversion.widen(grads[param].detach())
                sums[path] = grad * weight.astype(grad.dtype).to(grad.device)
                if param.id in row_counts:
                    uses[path] = row_counts[param.id]
        return cls(sums, weight, uses)

    def __add__(self, other: Accumulator) -> Accumulator:
        sparse = used_rows.sparse_in_sum((x.sums, x.uses) for x in (self, other))
        uses = {path: x for path, x in _added(self.uses, other.uses).items() if path in sparse}
        return Accumulator(_added(self.sums, other.sums), self.count + other.count, uses)

    def mean(self, model: Module) -> Gradients:
        """The mean gradients, or zeros if the count is 0."""
        params, divisor = model.parameters(), logic.where(self.count == 0, 1, self.count)
        return Gradients(
            {
                params[path].id: total / divisor.astype(total.dtype).to(total.device)
                for path, total in self.sums.items()
            },
            tuple(used_rows.as_update(params[path].id, x) for path, x in self.uses.items()),
        )

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        uses = {"uses": self.uses} if self.uses else {}
        return None, {"sums": self.sums, "count": self.count, **uses}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(**children)


def _added(first: Mapping[str, Tensor], second: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        **first,
        **{path: first[path] + x if path in first else x for path, x in second.items()},
    }
