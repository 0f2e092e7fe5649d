"""Lowers the learning rate when the monitored metric stalls."""

from __future__ import annotations

import dataclasses
import math
from typing import Literal, NamedTuple

from singe.core.errors import ArgumentError
from singe.tensor import checks
from singe.train.metrics.monitor import Entry, Monitor


class PlateauState(NamedTuple):
    monitor: str
    lr_scale: float = 1.0
    best: float = math.inf
    """As `Monitor.badness` has it, so lower is better."""
    stalled: int = 0
    """The epochs in a row without an improvement."""
    cooling: int = 0
    """The epochs left of the cooldown."""


@dataclasses.dataclass(frozen=True)
class Plateau:
    """Multiplies the learning rate by `factor` when the learner's `monitor` stalls.

    As in PyTorch's `ReduceLROnPlateau`, that is after more than `patience` epochs in a row that
    don't beat the best by `threshold`, a fraction of it ("rel") or an amount ("abs"). The next
    `cooldown` epochs are not counted. Every group's rate is scaled, on top of any schedule, but not
    below `min_lr`.
    """

    factor: float = 0.1
    patience: int = 10
    _: dataclasses.KW_ONLY
    threshold: float = 1e-4
    threshold_mode: Literal["rel", "abs"] = "rel"
    cooldown: int = 0
    min_lr: float = 0.0

    def __post_init__(self) -> None:
        if self.threshold_mode not in ("rel", "abs"):
            raise ArgumentError(
                f"Plateau: threshold_mode must be 'rel' or 'abs', got {self.threshold_mode!r}."
            )
        limits = {"factor": 1, "threshold": 1 if self.threshold_mode == "rel" else math.inf}
        for name, limit in (limits | {"min_lr": math.inf}).items():
            vars(self)[name] = checks.between("Plateau", name, getattr(self, name), 0, limit)
        for name in ("patience", "cooldown"):
            vars(self)[name] = checks.integer("Plateau", name, getattr(self, name), least=0)
        if self.factor in (0, 1):
            raise ArgumentError(f"Plateau: factor must be above 0 and below 1, got {self.factor}.")

    def _start(self, monitor: Monitor, earlier: PlateauState | None) -> PlateauState:
        """A run that branches from another keeps the rate, and the count if the metric is alike."""
        if earlier is not None and earlier.monitor == monitor.key:
            return earlier
        return PlateauState(monitor.key, 1.0 if earlier is None else earlier.lr_scale)

    def _after(self, state: PlateauState, monitor: Monitor, entry: Entry) -> PlateauState:
        _, lr_scale, best, stalled, cooling = state
        bar = best - self.threshold
        if self.threshold_mode == "rel":
            # With PyTorch's formula, a constant negative metric would improve for ever.
            bar = best * (1 - math.copysign(self.threshold, best)) if best < math.inf else best
        value = monitor.badness(entry)
        best, stalled = (value, 0) if value < bar else (best, stalled + 1)
        if cooling:
            stalled, cooling = 0, cooling - 1
        if stalled > self.patience:
            lr_scale, stalled, cooling = lr_scale * self.factor, 0, self.cooldown
        return PlateauState(monitor.key, lr_scale, best, stalled, cooling)

    def _scaled(self, rate: float, lr_scale: float) -> float:
        return max(rate * lr_scale, min(rate, self.min_lr))
