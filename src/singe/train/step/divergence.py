"""Detects a diverged run before its weights are saved in a checkpoint."""

from __future__ import annotations

import math
from typing import NoReturn

import numpy as np

from singe.core.errors import ArgumentError
from singe.module import Module, Param, State
from singe.train.errors import Diverged
from singe.train.step.accumulator import Accumulator


def is_valid(loss: float, count: float) -> bool:
    return math.isfinite(loss) and 0 <= count < math.inf


def refuse(name: str, loss: float, count: float, where: str) -> NoReturn:
    """Raise the error for a batch whose loss or count is invalid."""
    if not is_valid(0, count):
        raise ArgumentError(f"Output: count is {count} {where}. It must be finite and at least 0.")
    raise Diverged(
        f"the {name} is {loss} {where}. Lower the learning rate, and look for NaN in the data."
    )


def check_weights(model: Module, accumulator: Accumulator | None, where: str) -> None:
    """Raise if a weight is not finite. The loss would only show that one step later."""
    diverged = [
        path
        for path, x in model.tensors().items()
        if (isinstance(x, Param) and not x.frozen and not np.isfinite(x.numpy()).all())
        # State may be infinite on purpose, as a running maximum is at first.
        or (isinstance(x, State) and x.dtype.is_float and np.isnan(x.numpy()).any())
    ]
    sums = {} if accumulator is None else accumulator.sums
    diverged += [
        f"the gradient of {p}" for p, x in sums.items() if not np.isfinite(x.numpy()).all()
    ]
    if diverged:
        raise Diverged(
            f"{diverged[0]} is no longer finite {where}. "
            "Lower the learning rate, and look for NaN in the gradients."
        )
