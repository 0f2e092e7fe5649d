"""Everything that an update changes besides the model."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, Self, TypeVar

from singe.graph import tracing
from singe.module import Module
from singe.optim import Optimizer
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor
from singe.tensor.ops import arithmetic
from singe.train.step.average import Average
from singe.transforms.jit.flatten import Flattenable, attributes_of

M = TypeVar("M", bound=Module)


class Updater(Flattenable):
    """An optimizer with the learner's additions. A compiled step takes it as one argument."""

    optimizer: Optimizer
    average: Average | None
    lr_scale: float | None
    """A plateau's factor for every rate. It is an input of the step, so it compiles nothing."""
    min_lr: float
    _has_static_floats = False

    def __init__(
        self, optimizer: Optimizer, average: Average | None, lr_scale: float | None, min_lr: float
    ) -> None:
        fields = {"optimizer": optimizer, "average": average, "lr_scale": lr_scale}
        attributes_of(self).update(fields, min_lr=min_lr)

    def step(self, model: M, grads: Gradients) -> tuple[M, Updater]:
        return tracing.unwatched(lambda: self._step(model, grads), self.optimizer.rule)

    def with_lr_scale(self, lr_scale: float) -> Updater:
        return Updater(self.optimizer, self.average, lr_scale, self.min_lr)

    def _step(self, model: M, grads: Gradients) -> tuple[M, Updater]:
        adjust = None if self.lr_scale is None else self._scaled
        stepped, optimizer = self.optimizer._step(model, grads, None, adjust)
        if (average := self.average) is not None:
            average = average.after(model, self.optimizer.updates, grads, stepped)
        return stepped, Updater(optimizer, average, self.lr_scale, self.min_lr)

    def _scaled(self, rate: Tensor) -> Tensor:
        assert self.lr_scale is not None
        if not self.min_lr:
            return rate * self.lr_scale
        return arithmetic.maximum(rate * self.lr_scale, arithmetic.minimum(rate, self.min_lr))

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        children = {"optimizer": self.optimizer, "average": self.average, "lr_scale": self.lr_scale}
        return self.min_lr, children

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        return cls(**children, min_lr=fixed)
