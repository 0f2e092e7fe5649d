"""Learning-rate schedules, as functions of the number of finished updates."""

import itertools
import math
from typing import Literal, overload

from singe.config import Config
from singe.core import dtypes
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.tensor import checks
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import arithmetic, creation, functions, logic


class Schedule(Config):
    """Maps the number of finished updates, from 0, to a learning rate.

    A subclass adds its settings as fields, and defines `rate`.
    """

    def rate(self, step: Tensor) -> Operand:
        """The rate after `step` updates. `step` is a float64 tensor, traced under `jit`."""
        raise ArgumentTypeError(f"{type(self).__name__} defines no rate(self, step).")

    @overload
    def __call__(self, step: int) -> float: ...
    @overload
    def __call__(self, step: Tensor) -> Tensor: ...
    def __call__(self, step: int | Tensor) -> float | Tensor:
        """A float for an int, and float64 rates for a tensor of counts."""
        if not isinstance(step, Tensor):
            count = checks.integer(type(self).__name__, "step", step, least=0)
            return float(self(creation.tensor(count, device="numpy")))
        rate = self.rate(step.astype(dtypes.float64))
        return creation.full(step.shape, rate, dtype=dtypes.float64, device=step.device)

    def _require_at_least(self, least: float, *fields: str) -> None:
        for field in fields:
            checks.between(type(self).__name__, field, getattr(self, field), least, math.inf)


class Constant(Schedule):
    """A constant rate, `value`."""

    value: float

    def __post_init__(self) -> None:
        self._require_at_least(0, "value")

    def rate(self, step: Tensor) -> Operand:
        return self.value


class Linear(Schedule):
    """A straight line from `initial` to `final` over `total` updates, and `final` afterwards."""

    initial: float
    total: int
    final: float = 0.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "initial", "final")
        self._require_at_least(1, "total")

    def rate(self, step: Tensor) -> Operand:
        return _line(self.initial, self.final, _progress(step, 0, self.total))


class StepDecay(Schedule):
    """`initial`, multiplied by `factor` after each `every` updates."""

    initial: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        self._require_at_least(0, "initial", "factor")
        self._require_at_least(1, "every")

    def rate(self, step: Tensor) -> Operand:
        return self.initial * self.factor ** (step // self.every)


class Exponential(Schedule):
    """`initial`, multiplied by `factor` after each update."""

    initial: float
    factor: float

    def __post_init__(self) -> None:
        self._require_at_least(0, "initial", "factor")

    def rate(self, step: Tensor) -> Operand:
        return self.initial * self.factor**step


class Cosine(Schedule):
    """Half a cosine from `initial` to `final` over `total` updates, and `final` afterwards."""

    initial: float
    total: int
    final: float = 0.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "initial", "final")
        self._require_at_least(1, "total")

    def rate(self, step: Tensor) -> Operand:
        return _half_cosine(self.initial, self.final, _progress(step, 0, self.total))


class WarmupCosine(Schedule):
    """Linear warm-up from `initial` to `peak` in `warmup` updates, then cosine decay to `final`.

    `total` includes the warm-up.
    """

    peak: float
    warmup: int
    total: int
    initial: float = 0.0
    final: float = 0.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "peak", "warmup", "initial", "final")
        self._require_at_least(1, "total")
        if self.total < self.warmup:
            raise ArgumentError(
                f"WarmupCosine: total includes the warm-up, so {self.total} cannot be less than "
                f"warmup={self.warmup}."
            )

    def rate(self, step: Tensor) -> Operand:
        rising = _line(self.initial, self.peak, _progress(step, 0, self.warmup))
        falling = _half_cosine(self.peak, self.final, _progress(step, self.warmup, self.total))
        return logic.where(step < self.warmup, rising, falling)


class Noam(Schedule):
    """The Transformer's schedule: linear warm-up, then decay as the inverse square root.

    The peak, after `warmup` updates, is `factor / sqrt(d_model * warmup)`.
    """

    d_model: int
    warmup: int = 4000
    factor: float = 1.0

    def __post_init__(self) -> None:
        self._require_at_least(0, "factor")
        self._require_at_least(1, "d_model", "warmup")

    def rate(self, step: Tensor) -> Operand:
        number = step + 1  # the formula counts from 1
        shape = arithmetic.minimum(1 / number.sqrt(), number * self.warmup**-1.5)
        return shape * (self.factor / math.sqrt(self.d_model))


class OneCycle(Schedule):
    """PyTorch's `OneCycleLR`: rises to `peak`, then falls far lower, in `total` updates.

    Only the rate cycles, not the momentum. The last rate is kept after the end.
    """

    peak: float
    total: int
    pct_start: float = 0.3
    anneal_strategy: Literal["cos", "linear"] = "cos"
    div_factor: float = 25.0
    final_div_factor: float = 1e4
    three_phase: bool = False

    def __post_init__(self) -> None:
        self._require_at_least(0, "peak")
        self._require_at_least(1, "total")
        checks.between("OneCycle", "pct_start", self.pct_start, 0, 0.5 if self.three_phase else 1)
        if not (self.div_factor > 0 and self.final_div_factor > 0):
            raise ArgumentError("OneCycle: div_factor and final_div_factor must be above 0.")

    def rate(self, step: Tensor) -> Operand:
        initial, top = self.peak / self.div_factor, self.pct_start * self.total - 1
        corners = [(0.0, initial), (top, self.peak)]
        corners += [(2 * top, initial)] if self.three_phase else []
        corners += [(self.total - 1, initial / self.final_div_factor)]
        curve = _half_cosine if self.anneal_strategy == "cos" else _line
        rate: Tensor | None = None
        for (start, first), (end, last) in itertools.pairwise(corners):
            phase = curve(first, last, _progress(step, start, end))
            rate = phase if rate is None else logic.where(step > start, phase, rate)
        assert rate is not None
        return rate


def _progress(step: Tensor, start: float, end: float) -> Tensor:
    """The fraction of [start, end] that is done. A phase of zero length is always finished."""
    if end <= start:
        return creation.ones_like(step)
    return arithmetic.clip((step - start) / (end - start), 0, 1)


def _line(first: float, last: float, progress: Tensor) -> Tensor:
    return first * (1 - progress) + last * progress  # exact at both ends


def _half_cosine(first: float, last: float, progress: Tensor) -> Tensor:
    return _line(first, last, (1 - functions.cos(math.pi * progress)) / 2)
