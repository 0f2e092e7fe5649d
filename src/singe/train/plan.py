"""A learner's settings, checked."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from singe.backends import devices
from singe.core.dtypes import DType
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.ops import Rounding
from singe.graph import tracing
from singe.optim import Rule
from singe.tensor import autocast, checks
from singe.train.distributed import group
from singe.train.events import Callbacks
from singe.train.metrics import Loss, Metric
from singe.train.metrics.classification import gives_matrix
from singe.train.metrics.gauges import CpuUsage, Gauge, MemoryUsage
from singe.train.metrics.monitor import Entry, Monitor
from singe.train.plateau import Plateau
from singe.train.step.programs import Placement, Programs, Step
from singe.transforms.jit.free_axes import Axes

_GPU = "torch:cuda"


@dataclasses.dataclass(frozen=True)
class Plan:
    rule: Rule
    steps: tuple[Step, Step]
    """For training and for validation."""
    epochs: int
    metrics: Sequence[Metric]
    gauges: Sequence[Gauge]
    seed: int
    accumulate: int
    placements: Sequence[Placement]
    """One for each device of this process. The first holds the model."""
    checkpoint_every: int | None
    checkpoint_seconds: float | None
    patience: int | None
    ema: float | None
    plateau: Plateau | None
    callbacks: Callbacks
    free_axes: dict[str, Axes]
    precision: DType | None

    @property
    def device(self) -> str:
        return self.placements[0].device

    def extras(self) -> dict[str, Any]:
        """The settings of an update besides the rule, as JSON values."""
        return {"ema": self.ema, "plateau": self.plateau and dataclasses.asdict(self.plateau)}

    programs: dict[Hashable, Programs] | None = None
    """Where learners with the same steps, metrics and free axes keep their programs for each other.

    They must not run at the same time. Without it, each `fit` traces its steps again.
    """

    def rounding(self) -> Rounding | None:
        """That of the steps. Ask on the caller's thread, since each device may have its own."""
        if self.precision is None:
            return tracing.thread.autocast
        return autocast.rounding_for(self.precision)

    def is_out_of_patience(self, epochs: int, best: Entry | None) -> bool:
        """Whether to stop early after `epochs` epochs, of which `best` was the best."""
        if self.patience is None or best is None:
            return False
        return bool(epochs - best["epoch"] >= self.patience)


def require(role: str, value: object, holds: bool, expected: str) -> None:
    if not holds:
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise ArgumentTypeError(f"Learner: {role} must be {expected}, got {found}.")


def positive(role: str, value: int) -> int:
    return checks.integer("Learner", role, value, least=1)


def positive_or_none(role: str, value: int | None) -> int | None:
    return None if value is None else positive(role, value)


def seconds_or_none(value: float | None) -> float | None:
    require("checkpoint_seconds", value, not isinstance(value, bool), "a number")
    if value is None:
        return None
    return checks.between("Learner", "checkpoint_seconds", value, 0, math.inf)


def decay_or_none(value: float | None) -> float | None:
    require("ema", value, not isinstance(value, bool), "a decay such as 0.999")
    if value == 1:
        raise ArgumentError("Learner: ema must be below 1, or the average would never move.")
    return None if value is None else checks.between("Learner", "ema", value, 0, 1)


def listed(role: str, values: Iterable[Any]) -> list[Any]:
    is_list = isinstance(values, Iterable) and not isinstance(values, str | Mapping)
    require(role, values, is_list, "a list")
    return list(values)


def metrics_and_gauges(given: Iterable[Metric | Gauge]) -> tuple[list[Metric], list[Gauge]]:
    """Separate metrics from gauges, and add the defaults: the loss, CPU use and memory use."""
    metrics: dict[str, Metric] = {"loss": Loss()}
    gauges: dict[type, Gauge] = {}
    for metric in listed("metrics", given):
        if isinstance(metric, Gauge):
            if gauges.setdefault(type(metric), metric) is not metric:
                raise ArgumentError(f"Learner: metrics can hold only one {type(metric).__name__}.")
            continue
        parts = ("name", "higher_is_better", "measure", "compute")
        lacking = [part for part in parts if not hasattr(metric, part)]
        is_metric = not isinstance(metric, type) and len(lacking) < len(parts)
        require("each metric", metric, is_metric, f"an object with {', '.join(parts)}")
        if lacking:
            kind = type(metric).__name__
            raise ArgumentTypeError(f"Learner: the metric {kind} lacks {' and '.join(lacking)}.")
        require("a metric's name", metric.name, isinstance(metric.name, str), "a string")
        if metric.name in metrics and type(metric) is not Loss:
            raise ArgumentError(f"Learner: two metrics are called {metric.name!r}.")
        metrics[metric.name] = metric
    usual: dict[type, Gauge] = {CpuUsage: CpuUsage(), MemoryUsage: MemoryUsage()}
    return list(metrics.values()), list((usual | gauges).values())


def directions(metrics: Iterable[Metric]) -> dict[str, bool]:
    """Whether higher is better, by history key, for the metrics that are numbers."""
    numbers = (m for m in metrics if not gives_matrix(m))
    return {f"{s}/{m.name}": m.higher_is_better for m in numbers for s in ("valid", "train")}


def monitor_of(key: str, metrics: Iterable[Metric]) -> Monitor:
    choices = directions(metrics)
    if not isinstance(key, str) or key not in choices:
        raise ArgumentError(f"Learner: monitor must be one of {', '.join(choices)}, got {key!r}.")
    return Monitor(key, choices[key])


def device_names(given: Iterable[str] | None, of_model: Sequence[str]) -> list[str]:
    """The full names of the training devices. Empty if the model should not be moved."""
    if given is None:
        # A script written for one GPU puts its model on GPU 0 in every process. Spread them out.
        return [_own_device("cuda")] if list(of_model) == [f"{_GPU}:0"] else []
    names = [given] if isinstance(given, str) else listed("devices", given)
    if not names:
        raise ArgumentError("Learner: devices names 0 devices. Name at least one, or give None.")
    for name in names:
        require("each device", name, isinstance(name, str), "a name such as 'cpu'")
    return list(map(_own_device, names))


def _own_device(name: str) -> str:
    """The device's full name. Plain "cuda" picks a GPU by local rank, round-robin."""
    device = devices.backend_of(name).device
    if name not in ("cuda", _GPU):
        return device
    gpus = [one for one in devices.devices() if one.startswith(_GPU)]
    return gpus[group.current().local_rank % len(gpus)]
