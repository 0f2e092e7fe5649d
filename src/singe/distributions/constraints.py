"""The sets that parameters and values must lie in."""

from __future__ import annotations

import math
from collections.abc import Callable

from singe.core import dtypes
from singe.core.errors import ArgumentError
from singe.graph import tracing
from singe.tensor.base import Operand, Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.ops.along_axis import ItemError

__all__ = [
    "Constraint",
    "boolean",
    "greater_than",
    "half_open_interval",
    "independent",
    "integer_interval",
    "interval",
    "less_than",
    "nonnegative",
    "nonnegative_integer",
    "positive",
    "real",
    "real_vector",
    "unit_interval",
]


class Constraint:
    """The values that pass `test`. The description completes "... must be" in an error."""

    event_dim: int
    """How many of the last axes make up one value."""
    is_discrete: bool
    """Whether the values are whole numbers."""

    def __init__(
        self,
        description: str,
        test: Callable[[Tensor], Tensor],
        *,
        event_dim: int = 0,
        is_discrete: bool = False,
    ) -> None:
        self._description, self._test = description, test
        self.event_dim, self.is_discrete = event_dim, is_discrete

    def check(self, value: Tensor) -> Tensor:
        """A bool for each value: whether it lies in the set."""
        return self._test(value)

    def _require(self, name: str, role: str, value: Tensor) -> None:
        """Raise unless all do, compiled or not."""
        text = f"{name}: {role} must be {self._description}"
        unit = "item" if self.event_dim else "element"

        def error(index: list[int]) -> ArgumentError:
            place = index[0] if len(index) == 1 else tuple(index)
            return ArgumentError(f"{text}, but {f'{unit} {place}' if index else 'it'} is not.")

        wrong = ~self.check(value.detach())
        if tracing.thread.trace is not None or wrong._read().any():
            ItemError(error, ()).require_none(wrong, creation.zeros_like(wrong, dtype=dtypes.int64))

    def __repr__(self) -> str:
        return f"Constraint({self._description!r})"


class _Interval(Constraint):
    def __init__(
        self,
        description: str,
        lower_bound: Operand,
        upper_bound: Operand,
        *,
        has_lower: bool = True,
        has_upper: bool = True,
        is_discrete: bool = False,
    ) -> None:
        def test(x: Tensor) -> Tensor:
            holds = x >= lower_bound if has_lower else x > lower_bound
            if upper_bound is not math.inf or not has_upper:
                holds &= x <= upper_bound if has_upper else x < upper_bound
            return holds & (x == x.floor()) if is_discrete and x.dtype.is_float else holds

        super().__init__(description, test, is_discrete=is_discrete)
        self.lower_bound, self.upper_bound = lower_bound, upper_bound


def _shown(bound: Operand, otherwise: str) -> str:
    """Neither a tensor nor a free size has a value to show while it is traced."""
    return str(bound) if type(bound) in (int, float) else otherwise


def _span(lower: Operand, upper: Operand) -> str:
    return f"from {_shown(lower, 'the lower bound')} to {_shown(upper, 'the upper bound')}"


def interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    """The numbers between two bounds, and the bounds."""
    return _Interval(_span(lower_bound, upper_bound), lower_bound, upper_bound)


def half_open_interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    """As `interval`, without the upper bound."""
    description = f"{_span(lower_bound, upper_bound)}, and below the latter"
    return _Interval(description, lower_bound, upper_bound, has_upper=False)


def integer_interval(lower_bound: Operand, upper_bound: Operand) -> Constraint:
    """The whole numbers of an `interval`."""
    description = f"a whole number {_span(lower_bound, upper_bound)}"
    return _Interval(description, lower_bound, upper_bound, is_discrete=True)


def greater_than(lower_bound: Operand) -> Constraint:
    """The numbers above a bound."""
    description = f"above {_shown(lower_bound, 'the lower bound')}"
    return _Interval(description, lower_bound, math.inf, has_lower=False)


def less_than(upper_bound: Operand) -> Constraint:
    """The numbers below a bound."""
    description = f"below {_shown(upper_bound, 'the upper bound')}"
    return _Interval(description, -math.inf, upper_bound, has_upper=False)


def independent(base_constraint: Constraint, reinterpreted_batch_ndims: int) -> Constraint:
    """The arrays with that many more axes, all of whose entries lie in the base set."""
    if not reinterpreted_batch_ndims:
        return base_constraint
    axes = tuple(range(-reinterpreted_batch_ndims, 0))
    return Constraint(
        base_constraint._description,
        lambda x: base_constraint.check(x).all(axes),
        event_dim=base_constraint.event_dim + reinterpreted_batch_ndims,
        is_discrete=base_constraint.is_discrete,
    )


real = Constraint("free of NaN", lambda x: ~logic.isnan(x))
real_vector = independent(real, 1)
positive = greater_than(0)
nonnegative: Constraint = _Interval("at least 0", 0, math.inf)
unit_interval = interval(0, 1)
boolean: Constraint = _Interval("0 or 1", 0, 1, is_discrete=True)
nonnegative_integer: Constraint = _Interval(
    "a whole number from 0 up", 0, math.inf, has_upper=False, is_discrete=True
)
