"""Keeps the display's status up to date, and reads the learning rate, speed and gauges."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from singe.config import Config
from singe.tensor.ops import creation
from singe.train.display.base import Display
from singe.train.display.status import Status
from singe.train.errors import Diverged
from singe.train.metrics.gauges import Gauge
from singe.train.metrics.metric_sums import MetricSums, one_number
from singe.train.plan import Plan


class Progress:
    def __init__(self, display: Display, status: Status, plan: Plan) -> None:
        self.display = display
        self.status = status
        self.step: int | None = None
        """The number of updates so far, or None in `evaluate`."""
        self.lr_scale = 1.0
        self.outcome = "finished"
        self.gauge_error: Exception | None = None
        """The first error from a gauge. The loop raises it after saving the run."""
        self._plan = plan
        self._totals = MetricSums((), status.split)
        self._drawn = self._totals.sums
        self._restart_clock()
        status.readings = self.readings
        status.recent = self._recent

    @contextlib.contextmanager
    def shown(self) -> Iterator[None]:
        try:
            self.display.start(self.status)
            yield
        except KeyboardInterrupt:
            self.outcome = "interrupted"
            raise
        except BaseException as error:
            self.outcome = "diverged" if isinstance(error, Diverged) else "failed"
            raise
        finally:
            self.display.close(self.outcome)

    def begin(self, epoch: int, split: str, done: int, totals: MetricSums) -> None:
        """Start a training or validation pass, or resume one after `done` batches."""
        status = self.status
        status.epoch, status.split, status.done, status.results = epoch, split, done, totals.preview
        self._totals, self._drawn = totals, totals.sums
        self._restart_clock()

    def advance(self, done: int) -> None:
        self.status.done = done
        self.display.update()

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        self.status.is_compiling = True
        try:
            self.display.update()
            started = time.perf_counter()
            yield
            self._started += time.perf_counter() - started
        finally:
            self.status.is_compiling = False

    def readings(self, moment: tuple[int, float] | None = None) -> dict[str, float]:
        """The learning rate, the speed and the gauges. `moment` is a past `step` and `lr_scale`."""
        step, lr_scale = moment or (self.step, self.lr_scale)
        readings = {} if step is None else {"lr": self._rate_of_update(step, lr_scale)}
        seconds = time.perf_counter() - self._started
        if (items := self._totals.count - self._counted) and seconds > 0:
            readings["items_per_second"] = items / seconds
        for gauge in self._plan.gauges:
            readings |= self._read(gauge)
        return readings

    def rescale_rate(self, lr_scale: float) -> float | None:
        """Note a plateau's factor, and return the next update's rate if that changes it."""
        earlier, self.lr_scale = self.lr_scale, lr_scale
        if self.step is None or earlier == lr_scale:
            return None
        old, new = (self._rate_of_update(self.step + 1, x) for x in (earlier, lr_scale))
        return None if old == new else new

    def notices(self) -> list[str]:
        """The reasons why unavailable gauges have no readings."""
        gauges = self._plan.gauges
        return [gauge.notice for gauge in gauges if not self._read(gauge) and gauge.notice]

    def _read(self, gauge: Gauge) -> dict[str, float]:
        source = f"{type(gauge).__name__}.read"
        try:
            values = gauge.read().items()
            return {name: one_number(x, f"{source}, for {name!r},") for name, x in values}
        except Exception as error:
            error.add_note(f"In the gauge {source}, which returns a dict from names to numbers.")
            self.gauge_error = self.gauge_error or error
            return {}

    def _recent(self) -> dict[str, float]:
        earlier, self._drawn = self._drawn, self._totals.sums
        return self._totals.results_since(earlier)

    def _restart_clock(self) -> None:
        self._started, self._counted = time.perf_counter(), self._totals.count

    def _rate_of_update(self, step: int, lr_scale: float) -> float:
        rate: Any = self._plan.rule.lr
        if isinstance(rate, Config):
            assert callable(rate)
            rate = rate(creation.tensor(max(step - 1, 0), device=self._plan.device))
        plateau = self._plan.plateau
        return float(rate) if plateau is None else plateau._scaled(float(rate), lr_scale)
