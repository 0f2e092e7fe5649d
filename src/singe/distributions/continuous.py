"""Distributions of one real number."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import ClassVar

from singe.core import dtypes
from singe.distributions import constraints, samplers, tails
from singe.distributions.base import Distribution, Values
from singe.distributions.constraints import Constraint
from singe.distributions.formulas import HALF_LOG_TAU, gamma_log_density, times_log, times_log1p
from singe.distributions.values import in_float32, in_float64, with_values
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic
from singe.tensor.ops.creation import ShapeLike
from singe.tensor.ops.movement import broadcast_to
from singe.tensor.random import sampling
from singe.tensor.special.error_function import erfc, normal_quantile
from singe.tensor.special.gamma import digamma_rise, log_beta, stirling_error


class Normal(Distribution):
    """The normal distribution with mean `loc` and standard deviation `scale`."""

    arg_constraints: ClassVar = {"loc": constraints.real, "scale": constraints.positive}
    support = constraints.real

    def __init__(self, loc: Values, scale: Values, validate_args: bool | None = None) -> None:
        self.loc, self.scale = self._broadcast(loc=loc, scale=scale)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    @property
    def stddev(self) -> Tensor:
        return self.scale

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return sampling.normal(shape, self.loc, self.scale, dtype=self.loc.dtype)

    @in_float32
    def log_prob(self, value: Values) -> Tensor:
        z = (self._validate_sample(value) - self.loc) / self.scale
        return -0.5 * z * z - (self.scale.log() + HALF_LOG_TAU)

    @in_float64
    def cdf(self, value: Values) -> Tensor:
        z = (self._validate_sample(value, "cdf") - self.loc) / self.scale
        return erfc(z * -math.sqrt(0.5)) / 2

    @in_float64
    def icdf(self, value: Values) -> Tensor:
        return self.loc + self.scale * normal_quantile(self._probability(value))

    @in_float32
    def entropy(self) -> Tensor:
        return self.scale.log() + (HALF_LOG_TAU + 0.5)


class Uniform(Distribution):
    """The uniform distribution from `low` up to, but without, `high`."""

    def __init__(self, low: Values, high: Values, validate_args: bool | None = None) -> None:
        self.low, self.high = self._broadcast(low=low, high=high)
        super().__init__(validate_args=validate_args)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        return {
            "low": Constraint("below high", lambda low: low < self.high),
            "high": constraints.real,
        }

    @property
    def support(self) -> Constraint:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return creation.full_like(self.low, math.nan)

    @property
    def variance(self) -> Tensor:
        return self.stddev.square()

    @property
    def stddev(self) -> Tensor:
        return (self.high - self.low) / math.sqrt(12)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        x = sampling.uniform(shape, self.low, self.high, dtype=self.low.dtype)
        # What rounds up to `high` goes to `low`, to which only half as much rounds down.
        return with_values(x, logic.where(x >= self.high, self.low, x))

    @in_float32
    def log_prob(self, value: Values) -> Tensor:
        x = self._validate_sample(value)
        outside = logic.where((x < self.low) | (x >= self.high), -math.inf, creation.zeros_like(x))
        return logic.where(logic.isnan(x), x, outside) - self.entropy()

    @in_float32
    def cdf(self, value: Values) -> Tensor:
        return ((self._validate_sample(value, "cdf") - self.low) / (self.high - self.low)).clip(
            0, 1
        )

    @in_float32
    def icdf(self, value: Values) -> Tensor:
        return self.low + self._probability(value) * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Gamma(Distribution):
    """The gamma distribution with shape `concentration` and scale 1 / `rate`."""

    arg_constraints: ClassVar = dict.fromkeys(["concentration", "rate"], constraints.positive)
    support = constraints.nonnegative

    def __init__(
        self, concentration: Values, rate: Values, validate_args: bool | None = None
    ) -> None:
        self.concentration, self.rate = self._broadcast(concentration=concentration, rate=rate)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return ((self.concentration - 1) / self.rate).clip(0)

    @property
    def variance(self) -> Tensor:
        return self.mean / self.rate

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        return samplers.gamma(broadcast_to(self.concentration, shape), self.rate)

    @in_float64
    def log_prob(self, value: Values) -> Tensor:
        return gamma_log_density(self.concentration, self._validate_sample(value), self.rate)

    @in_float64
    def cdf(self, value: Values) -> Tensor:
        return tails.gamma_cdf(self.concentration, self.rate * self._validate_sample(value, "cdf"))

    @in_float64
    def entropy(self) -> Tensor:
        a = self.concentration
        errors = stirling_error(0)(a) + (1 - a) * stirling_error(1)(a) - 0.5 / a
        return a.log() / 2 + (HALF_LOG_TAU + 0.5) + errors - self.rate.log()


class Beta(Distribution):
    """The beta distribution on [0, 1]. `concentration1` pulls towards 1, and the other to 0."""

    arg_constraints: ClassVar = {
        "concentration1": constraints.positive,
        "concentration0": constraints.positive,
    }
    support = constraints.unit_interval

    def __init__(
        self, concentration1: Values, concentration0: Values, validate_args: bool | None = None
    ) -> None:
        self.concentration1, self.concentration0 = self._broadcast(
            concentration1=concentration1, concentration0=concentration0
        )
        super().__init__(validate_args=validate_args)

    @property
    @in_float64
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    @in_float64
    def mode(self) -> Tensor:
        a, b = (self.concentration1 - 1).clip(0), (self.concentration0 - 1).clip(0)
        has_two = (self.concentration1 < 1) & (self.concentration0 < 1)
        return logic.where(has_two, 1, a / logic.where(has_two, 1, a + b))

    @property
    @in_float64
    def variance(self) -> Tensor:
        total = self.concentration1 + self.concentration0
        return self.mean * (self.concentration0 / total) / (total + 1)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        shape = self._extended_shape(sample_shape)
        a, b = (broadcast_to(x, shape) for x in (self.concentration1, self.concentration0))
        return samplers.beta(a, b)

    @in_float64
    def log_prob(self, value: Values) -> Tensor:
        a, b, x = self.concentration1, self.concentration0, self._validate_sample(value)
        return times_log(a - 1, x) + times_log1p(b - 1, -x) - log_beta(a, b)

    @in_float64
    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return log_beta(a, b) + (a - 1) * digamma_rise(a, b) + (b - 1) * digamma_rise(b, a)


class StudentT(Distribution):
    """Student's t with `df` degrees of freedom, times `scale`, plus `loc`."""

    arg_constraints: ClassVar = {
        "df": constraints.positive,
        "loc": constraints.real,
        "scale": constraints.positive,
    }
    support = constraints.real

    def __init__(
        self, df: Values, loc: Values = 0.0, scale: Values = 1.0, validate_args: bool | None = None
    ) -> None:
        self.df, self.loc, self.scale = self._broadcast(df=df, loc=loc, scale=scale)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return logic.where(self.df > 1, self.loc, math.nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    @in_float64
    def variance(self) -> Tensor:
        df = logic.where(self.df > 2, self._finite_df(), 3)
        finite = self.scale.square() * (1 + 2 / (df - 2))
        return logic.where(self.df > 1, logic.where(self.df > 2, finite, math.inf), math.nan)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        df = broadcast_to(self._finite_df(), self._extended_shape(sample_shape))
        return self.loc + self.scale * samplers.student(df, self.df.dtype)

    @in_float64
    def log_prob(self, value: Values) -> Tensor:
        df, t = self._finite_df(), (self._validate_sample(value) - self.loc) / self.scale
        return -(df + 1) / 2 * (t * t / df).log1p() - self._log_normalizer(df)

    @in_float64
    def entropy(self) -> Tensor:
        df = self._finite_df()
        rise = digamma_rise(df / 2, creation.full_like(df, 0.5))
        return (df + 1) / 2 * rise + self._log_normalizer(df)

    def _finite_df(self) -> Tensor:
        """Long before this, the distribution is the normal one to the last bit."""
        return self.df.astype(dtypes.float64).clip(max=1e30)

    def _log_normalizer(self, df: Tensor) -> Tensor:
        return log_beta(df / 2, creation.full_like(df, 0.5)) + df.log() / 2 + self.scale.log()
