"""`Rule`: the settings of an optimizer, and its update of one parameter."""

from __future__ import annotations

import inspect
import math
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn, Self, TypeAlias

from singe.config import Config
from singe.core import tree
from singe.core.errors import ArgumentTypeError
from singe.module import Module
from singe.optim import groups
from singe.optim.schedules import Schedule
from singe.tensor import checks
from singe.tensor.base import Tensor

if TYPE_CHECKING:
    from singe.optim.optimizer import Optimizer

Rate: TypeAlias = float | Schedule | Config
"""Any config that can be called with the number of finished updates serves as a schedule."""


class Rule(Config, tree.Branch):
    """The base of update rules. A subclass adds fields, and defines `init_state` and `update`.

    `lr` is a number or a schedule. `clip_norm` limits the global norm of the model's gradients.
    `groups` maps path patterns to settings, including `lr_scale`, that override the rule's for the
    matching parameters. For each setting, the first match wins.
    """

    lr: Rate = 1e-3
    clip_norm: float | None = None
    groups: Mapping[str, Mapping[str, Any]] | None = None

    def __init_subclass__(cls, **options: Any) -> None:
        # `lr: float = 0.1` in a subclass changes the default, but should still allow schedules.
        if inspect.get_annotations(cls).get("lr") in (float, "float"):
            cls.__annotations__["lr"] = Rate
        super().__init_subclass__(**options)

    def __init__(self, /, *unnamed: NoReturn, **values: Any) -> None:
        # Not in __post_init__, which a subclass may replace.
        if unnamed and isinstance(unnamed[0], Module | Iterable):
            raise ArgumentTypeError(
                f"a rule takes no parameters. Use optimizer = {type(self).__name__}(lr=...)"
                ".init(model), and groups= for settings that differ."
            )
        super().__init__(*unnamed, **values)
        if not (isinstance(self.lr, Config) and callable(self.lr)):
            self._require_non_negative("lr")
        if self.clip_norm is not None:
            self._require_non_negative("clip_norm")
        groups.check_settings(self)

    def init(self, model: Module) -> Optimizer:
        """An optimizer with fresh state for the model's trainable parameters."""
        from singe.optim.optimizer import Optimizer

        return Optimizer._start(self, model)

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

    def _with_lr(self, lr: Any) -> Self:
        """A copy that is not checked, since under `jit` the rate is a tensor."""
        return self._join(self, {"lr": lr})

    # The rate is a rule's only child, so it is the only setting that changes without recompiling.

    def _split(self) -> tuple[Hashable, dict[Any, Any]]:
        return self._with_lr(0.0), {"lr": self.lr}

    @classmethod
    def _join(cls, fixed: Any, children: dict[Any, Any]) -> Self:
        self = object.__new__(cls)
        vars(self).update(vars(fixed), **children)
        return self
