"""`Rule`: the settings of an optimizer, and its update of one parameter."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any, Self

from singe.config import Config
from singe.core import tree
from singe.core.errors import ArgumentTypeError
from singe.module import Module
from singe.tensor import checks
from singe.tensor.base import Tensor

if TYPE_CHECKING:
    from singe.optim.optimizer import Optimizer


class Rule(Config, tree.Branch):
    """A subclass adds its settings as fields, and defines `init_state` and `update`."""

    lr: float = 1e-3

    def __post_init__(self) -> None:
        self._require_non_negative("lr")

    def init(self, model: Module) -> Optimizer:
        """An optimizer with fresh state for the model's trainable parameters."""
        from singe.optim.optimizer import Optimizer

        return Optimizer._join(None, {"rule": self, "state": {}}).sync(model)

    def init_state(self, param: Tensor) -> Any:
        """The state to keep for one parameter: any nesting of tensors, or None."""
        return None

    def update(
        self, param: Tensor, grad: Tensor, state: Any, *, lr: Tensor, step: Tensor
    ) -> tuple[Tensor, Any]:
        """The parameter's new values and state. `step` counts its updates from 1."""
        raise ArgumentTypeError(f"{type(self).__name__} defines no update.")

    def _require_non_negative(self, *fields: str) -> None:
        for field in fields:
            checks.between(type(self).__name__, field, getattr(self, field), 0, math.inf)

    # The rate is a rule's only child, so it alone can change without a new compilation.

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return self._join(self, {"lr": 0.0}), {"lr": self.lr}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(vars(fixed), **children)
        return self
