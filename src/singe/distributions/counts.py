"""Distributions of counts. Their draws are floats, in the type of the parameters."""

from __future__ import annotations

import math
from typing import ClassVar

from singe.core import dtypes
from singe.distributions import constraints, samplers
from singe.distributions.base import Distribution, Values
from singe.distributions.choices import ByChance
from singe.distributions.formulas import gamma_log_density
from singe.distributions.values import in_float64
from singe.nn.activations.functions import logsigmoid
from singe.tensor.base import Tensor
from singe.tensor.ops import logic
from singe.tensor.ops.creation import ShapeLike
from singe.tensor.ops.movement import broadcast_to
from singe.tensor.special.gamma import log_beta


class Poisson(Distribution):
    """The Poisson distribution with mean `rate`."""

    arg_constraints: ClassVar = {"rate": constraints.nonnegative}
    support = constraints.nonnegative_integer

    def __init__(self, rate: Values, validate_args: bool | None = None) -> None:
        (self.rate,) = self._broadcast(rate=rate)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        rate = broadcast_to(self.rate.detach(), self._extended_shape(sample_shape))
        return samplers.poisson(rate).astype(rate.dtype)

    @in_float64
    def log_prob(self, value: Values) -> Tensor:
        count = self._validate_sample(value).astype(dtypes.float64)
        return logic.where(count < 0, -math.inf, gamma_log_density(count.clip(0) + 1, self.rate))


class NegativeBinomial(ByChance):
    """The successes before `total_count` failures, if a trial succeeds with probability `probs`.

    That may be given as `logits` instead, and `total_count` need not be whole.
    """

    arg_constraints: ClassVar = {
        "total_count": constraints.nonnegative,
        "probs": constraints.half_open_interval(0, 1),
        "logits": constraints.real,
    }
    support = constraints.nonnegative_integer

    def __init__(
        self,
        total_count: Values,
        probs: Values | None = None,
        logits: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = self._only_one(probs=probs, logits=logits)
        self.total_count, chance = self._broadcast(total_count=total_count, **given)
        self._hold(next(iter(given)), chance)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.total_count * self._odds()).astype(self.total_count.dtype)

    @property
    def mode(self) -> Tensor:
        return (
            ((self.total_count - 1) * self._odds()).astype(self.total_count.dtype).floor().clip(0)
        )

    @property
    def variance(self) -> Tensor:
        odds = self._odds()
        return (self.total_count * odds * (1 + odds)).astype(self.total_count.dtype)

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        given = self._given.detach().astype(dtypes.float64)
        log_odds = given if self._probs is None else (given / (1 - given)).log()
        total = broadcast_to(self.total_count.detach(), self._extended_shape(sample_shape))
        return samplers.poisson((samplers.log_gamma(total) + log_odds).exp()).astype(total.dtype)

    def log_prob(self, value: Values) -> Tensor:
        x = self._validate_sample(value)
        k, n = x.astype(dtypes.float64), self.total_count.astype(dtypes.float64)
        logits = self._log_odds(dtypes.float64)
        # The stand-ins keep NaN out of the gradients of the cases that are set apart.
        some, count = logic.where(n == 0, 1, n), k.clip(0)
        # log((n + k) / n). At a count of 0, its two slopes of 1 / n would swamp the gradient.
        rise = (some + count).log() - some.log()
        rise = logic.where(k == 0, logic.where(k == 0, k, 0) / some, rise)
        ways = -log_beta(some + 1, count + 1) - (some + count).log1p() - rise
        successes = k * logsigmoid(logic.where((k == 0) & logic.isinf(logits), 0, logits))
        is_impossible = (k < 0) | ((n == 0) & (k > 0))
        rest = logic.where(is_impossible, -math.inf, logic.where(n == 0, 0, ways) + successes)
        return (n * logsigmoid(-logits) + rest).astype(dtypes.promote(x.dtype, self._given.dtype))

    def _odds(self) -> Tensor:
        """In float64."""
        if self._probs is None:
            return self._log_odds(dtypes.float64).exp()
        probs = self._probs.astype(dtypes.float64)
        return probs / (1 - probs)
