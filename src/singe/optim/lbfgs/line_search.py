"""A search along a direction for a step that meets the strong Wolfe conditions."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from singe.core.backend import Array
from singe.core.errors import SingeError
from singe.optim.lbfgs.history import dot
from singe.optim.lbfgs.objective import Evaluation, Objective

_DECREASE, _CURVATURE = 1e-4, 0.9
_MAX_TRIALS = 40
_NARROW = 1e-3
"""A bracket this small beside its step holds a kink or a jump, and no Wolfe point."""


class Trial(NamedTuple):
    """A step's length, and what was found there. Where the loss is undefined, that is nothing."""

    length: float
    found: Evaluation | None = None
    loss: float = math.nan
    slope: float = math.nan


class LineSearch:
    def __init__(self, objective: Objective[Any]) -> None:
        self.failure: str | None = None
        """Why the loss was undefined at some trial of the last search."""
        self._objective = objective

    def along(self, start: Evaluation, direction: Array, ceiling: float) -> Evaluation | None:
        """A Wolfe point, or else any point with a lower loss, or else None.

        Close to a minimum, rounding hides the loss's decrease long before it hides the slope. So a
        loss of at most `ceiling` counts as a decrease, at a point whose slope meets its condition.
        """
        self.failure = None
        low = first = Trial(0.0, start, start.loss, dot(start.gradient, direction))
        if not -math.inf < first.slope < 0:
            return None
        high: Trial | None = None  # once there is one, a minimum lies between `low` and `high`
        length = 1.0
        for _ in range(_MAX_TRIALS):
            trial, previous = self._try(start, direction, length, low), low
            if high and trial.found is low.found:
                break
            enough = start.loss + _DECREASE * length * first.slope
            is_level = abs(trial.loss - start.loss) <= start.noise and trial.loss <= ceiling
            if not (is_level or trial.loss <= min(enough, low.loss)):
                high = trial
            elif abs(trial.slope) <= -_CURVATURE * first.slope:
                return trial.found
            elif high and not high.found and trial.loss < start.loss:
                return trial.found  # going on would end at the domain's edge, with no room to turn
            else:
                if trial.slope * (high.length - length if high else 1) >= 0:
                    high = low
                low = trial
            if not high:
                length = _minimum_within(previous, low, start.noise, 2, 10)
            elif abs(high.length - low.length) <= _NARROW * low.length:
                break
            else:
                length = _minimum_within(low, high, start.noise, 0.1, 0.9)
        return low.found if low.loss < start.loss else None

    def _try(self, start: Evaluation, direction: Array, length: float, known: Trial) -> Trial:
        x = self._objective.moved(start.x, length * direction)
        if known.found and np.array_equal(x, known.found.x):
            return known._replace(length=length)
        try:
            found = self._objective.evaluate(x)
        except (SingeError, np.linalg.LinAlgError) as error:
            # It worked at the start, so this is a check on values, such as a Cholesky factor's.
            self.failure = str(error)
            return Trial(length)
        slope = dot(found.gradient, direction)
        if found.is_finite and math.isfinite(slope) and np.isfinite(x).all():
            return Trial(length, found, found.loss, slope)
        self.failure = "the loss or its gradient was not finite."
        return Trial(length)


def _minimum_within(a: Trial, b: Trial, noise: float, least: float, most: float) -> float:
    """The length at the minimum of the cubic through two trials, which is downhill from `a`.

    `least` and `most` bound it, as fractions of the way from `a` to `b`.
    """
    gap = b.length - a.length
    if not b.found:
        return a.length + 0.25 * gap
    # In units in which the gap is 1 and the slope at `a` is -1.
    drop = np.float64(-a.slope * gap)
    end, rise = b.slope * gap / drop, (b.loss - a.loss) / drop
    if abs(b.loss - a.loss) <= noise:
        rise = (end - 1) / 2  # only the slopes can be trusted, and they give a parabola
    quadratic, cubic = 3 * rise + 2 - end, end - 1 - 2 * rise
    fraction = float(1 / (quadratic + np.sqrt(quadratic * quadratic + 3 * cubic)))
    if not fraction >= 0:  # it has no minimum ahead, or the losses are too far apart for floats
        fraction = most if b.loss <= a.loss + noise else least
    return a.length + gap * min(max(fraction, least), most)
