"""The return types of a step."""

from __future__ import annotations

import dataclasses
from typing import Any

from singe.core.errors import ArgumentTypeError, ShapeError
from singe.graph.free_sizes import is_free
from singe.tensor import checks
from singe.tensor.autodiff.gradients import Gradients
from singe.tensor.base import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Output:
    """The result of a step on one batch. The fields besides `loss` are for the metrics.

    `loss` is a mean over `count` items or tokens, by default the batch's length.
    """

    loss: Tensor
    predictions: Any = None
    targets: Any = None
    count: Tensor | int | float | None = None
    extras: Any = None

    def __post_init__(self) -> None:
        checks.floats("Output: loss", self.loss)
        for role, value in (("loss", self.loss), ("count", self.count)):
            if isinstance(value, Tensor) and value.size != 1:
                raise ShapeError(f"Output: {role} must be one number, but has shape {value.shape}.")
        if (
            self.count is not None
            and not isinstance(self.count, Tensor)
            and not is_free(self.count)
        ):
            checks.between("Output", "count", self.count, 0, float("inf"))


@dataclasses.dataclass(frozen=True, eq=False)
class TrainOutput:
    """The result of a step that calls `backward` itself."""

    grads: Gradients
    output: Output

    def __post_init__(self) -> None:
        if not isinstance(self.grads, Gradients) or not isinstance(self.output, Output):
            raise ArgumentTypeError(
                f"TrainOutput takes Gradients and an Output, got {type(self.grads).__name__} and "
                f"{type(self.output).__name__}."
            )
