"""The exponential moving average of a model."""

from __future__ import annotations

import math
import sys
from collections.abc import Hashable, Mapping
from typing import Any, Self, TypeVar

from singe import nn
from singe.module import Module, State
from singe.module.traversal import rewrite
from singe.tensor.autodiff import used_rows
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import along_axis, conversion, creation, functions, logic, movement
from singe.train.step import flat_gradients
from singe.transforms.jit.flatten import Flattenable, attributes_of

M = TypeVar("M", bound=Module)


class Average(Flattenable):
    """The averages of the trainable parameters and the float state. The rest is the model's own.

    A sparse table's rows are averaged only just before they change, so that an update costs time by
    the batch. A row is constant in between, so the steps that it missed have a closed form. The
    methods' `updates` is the optimizer's count for the model that they are given.
    """

    decay: float
    values: dict[str, Tensor]
    """By path. At least float32, since half precision would lose the small steps."""
    reached: dict[str, Tensor]
    """For each sparse table, by path: the update up to which each row is averaged, as [rows, 1]."""

    def __init__(
        self, decay: float, values: Mapping[str, Tensor], reached: Mapping[str, Tensor]
    ) -> None:
        attributes_of(self).update(decay=decay, values=dict(values), reached=dict(reached))

    @classmethod
    def start(
        cls, decay: float, model: Module, updates: Tensor, earlier: Average | None
    ) -> Average:
        """Go on from an earlier average if there is one, and otherwise from the model."""
        members = {p: x for p, x in flat_gradients.members(model).items() if x.dtype.is_float}
        sparse = _sparse_tables(model)
        tables = {path: x for path, x in members.items() if id(x) in sparse}
        known, reached = {}, {}
        if earlier is not None:
            found = earlier.decay, earlier.values.keys(), earlier.reached.keys()
            if found == (decay, members.keys(), tables.keys()):
                known, reached = earlier.values, earlier.reached
            else:
                known = earlier._current(model, updates)
        values = {path: known[path] if path in known else _wide(x) for path, x in members.items()}
        reached = reached or {
            path: creation.full((len(x), 1), int(updates), device=x.device)
            for path, x in tables.items()
        }
        return cls(decay, values, reached)

    def of(self, model: M, updates: Tensor) -> M:
        """The model with the averages in place of its values."""
        values = self._current(model, updates)

        def change(path: str, x: Tensor, _mode: object) -> Tensor:
            return x._with_values(values[path].astype(x.dtype)) if path in values else x

        return rewrite(model, change)

    def after(self, model: Module, updates: Tensor, grads: Gradients, stepped: Module) -> Average:
        """The average once `grads` have turned `model` into `stepped`."""
        values, reached = dict(self.values), dict(self.reached)
        old, new, counts = model.parameters(), stepped.tensors(), grads._row_counts()
        for path in values:
            if path not in reached:
                values[path] = self._followed(values[path], new[path])
            elif (table := old[path]) in grads:
                index = used_rows.candidates(counts[table.id]) if table.id in counts else None
                values[path], reached[path] = self._with_rows_current(path, table, updates, index)
        return Average(self.decay, values, reached)

    def _followed(self, average: Tensor, x: Tensor) -> Tensor:
        target = _wide(x)
        gap = target - average  # measured from the nearer end, as in `Module.lerp`
        moved = average + (1 - self.decay) * gap if self.decay > 0.5 else target - self.decay * gap
        # State may be infinite on purpose, as a running maximum is at first.
        return logic.where(logic.isfinite(gap), moved, target) if isinstance(x, State) else moved

    def _current(self, model: Module, updates: Tensor) -> dict[str, Tensor]:
        tables = model.parameters() if self.reached else {}
        return self.values | {
            path: self._with_rows_current(path, tables[path], updates, None)[0]
            for path in self.reached
        }

    def _with_rows_current(
        self, path: str, table: Tensor, updates: Tensor, index: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """A table's `values` and `reached`, with the rows at `index`, or all, up to date."""
        whole = self.values[path], self.reached[path], table.detach()
        rows = whole if index is None else (along_axis.gather(x, index, 0) for x in whole)
        average, reached, target = rows
        now = movement.broadcast_to(updates.to(table.device), reached.shape)
        log_decay = math.log(max(self.decay, sys.float_info.min))
        share = -functions.expm1((now - reached).astype(average.dtype) * log_decay)
        average = average + share * (_wide(target) - average)
        if index is None:
            return average, now
        values = along_axis.scatter(whole[0], index, average, 0)
        return values, along_axis.scatter(whole[1], index, now, 0)

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return self.decay, {"values": self.values, "reached": self.reached}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(fixed, **children)


def _wide(x: Tensor) -> Tensor:
    return conversion.widen(x.detach())


def _sparse_tables(model: Module) -> set[int]:
    layers = (part for part in model.modules().values() if isinstance(part, nn.Embedding))
    return {id(layer.weight) for layer in layers if layer.sparse and layer.weight.ndim == 2}
