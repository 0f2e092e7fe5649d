"""Choices among a few outcomes, given by probabilities or by logits."""

from __future__ import annotations

import math
from typing import ClassVar, NamedTuple

from singe.core import dtypes
from singe.core.dtypes import DType
from singe.core.errors import ShapeError
from singe.core.ops import Shape
from singe.distributions import constraints
from singe.distributions.base import Distribution, Values
from singe.distributions.constraints import Constraint
from singe.distributions.values import in_float32
from singe.nn.activations.functions import logsigmoid
from singe.nn.softmax import log_softmax
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, logic, selection, typeinfo
from singe.tensor.ops.creation import ShapeLike
from singe.tensor.ops.movement import broadcast_to
from singe.tensor.random import sampling


class Outcomes(NamedTuple):
    probs: Tensor
    logs: Tensor
    is_impossible: Tensor
    """A probability that only underflows is not."""

    def entropy_terms(self) -> Tensor:
        return -self.probs * logic.where(logic.isinf(self.logs), 0, self.logs)

    def divergence_terms(self, other: Outcomes) -> Tensor:
        gaps = logic.where(self.is_impossible | other.is_impossible, 0, self.logs - other.logs)
        return logic.where(other.is_impossible & ~self.is_impossible, math.inf, self.probs * gaps)


class ByChance(Distribution):
    """It holds either `_probs` or `_logits`, and computes the other when asked."""

    _probs: Tensor | None = None
    _logits: Tensor | None = None

    @property
    def probs(self) -> Tensor:
        """The probabilities, however they were given."""
        return self._given.sigmoid() if self._probs is None else self._probs

    @property
    def logits(self) -> Tensor:
        """The log-odds. Given probabilities are first kept a rounding error away from 0 and 1."""
        return self._log_odds(dtypes.widened(self._given.dtype)).astype(self._given.dtype)

    @property
    def param_shape(self) -> Shape:
        """The shape of `probs` and `logits`."""
        return self._given.shape

    @property
    def _given(self) -> Tensor:
        given = self._logits if self._probs is None else self._probs
        assert given is not None
        return given

    def _held_probs(self, dtype: DType) -> Tensor:
        """As in PyTorch, so that a saturated sigmoid or softmax gives a finite loss."""
        eps = typeinfo.finfo(dtypes.widened(self._given.dtype)).eps
        return self._given.astype(dtype).clip(eps, 1 - eps)

    def _log_odds(self, dtype: DType) -> Tensor:
        if self._probs is None:
            return self._given.astype(dtype)
        held = self._held_probs(dtype)
        return held.log() - (-held).log1p()

    def _hold(self, role: str, x: Tensor) -> None:
        setattr(self, f"_{role}", x)


class Bernoulli(ByChance):
    """1 with probability `probs`, or sigmoid(`logits`), and else 0. Draws are floats."""

    arg_constraints: ClassVar = {"probs": constraints.unit_interval, "logits": constraints.real}
    support = constraints.boolean

    def __init__(
        self,
        probs: Values | None = None,
        logits: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = self._only_one(probs=probs, logits=logits)
        (role,), (x,) = given, self._broadcast(**given)
        self._hold(role, x)
        super().__init__(validate_args=validate_args)

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        lead = self._given.detach() - (0 if self._probs is None else 0.5)
        return logic.where(lead == 0, math.nan, (lead > 0).astype(lead.dtype))

    @property
    @in_float32
    def variance(self) -> Tensor:
        zero, one = self._outcomes()
        return zero.probs * one.probs

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        # The steps of a float32 would make every chance at least 6e-8.
        given = self._given.detach().astype(dtypes.float64)
        shape = self._extended_shape(sample_shape)
        unit = sampling.uniform(shape, dtype=dtypes.float64, device=given.device)
        return (unit < (given.sigmoid() if self._probs is None else given)).astype(
            self._given.dtype
        )

    @in_float32
    def log_prob(self, value: Values) -> Tensor:
        def part(share: Tensor, logs: Tensor) -> Tensor:
            return share * logic.where((share == 0) & logic.isinf(logs), 0, logs)

        x, logits = self._validate_sample(value), self.logits
        return part(x, logsigmoid(logits)) + part(1 - x, logsigmoid(-logits))

    @in_float32
    def entropy(self) -> Tensor:
        zero, one = self._outcomes()
        return zero.entropy_terms() + one.entropy_terms()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(2, self._given, expand).astype(self._given.dtype)

    def _outcomes(self) -> tuple[Outcomes, Outcomes]:
        """Those of 0 and of 1."""

        def outcome(logits: Tensor, probs: Tensor | None) -> Outcomes:
            if probs is None:
                # exp keeps the gradient of a probability near 1, which sigmoid rounds away.
                return Outcomes((logs := logsigmoid(logits)).exp(), logs, logits == -math.inf)
            return Outcomes(probs, logsigmoid(logits), probs == 0)

        logits, probs = self.logits, self._probs
        return outcome(-logits, None if probs is None else 1 - probs), outcome(logits, probs)


class Categorical(ByChance):
    """One of the classes along the last axis, in proportion to `probs` or to exp(`logits`).

    Draws are int64. A logit of -inf masks its class.
    """

    arg_constraints: ClassVar = {
        "probs": Constraint(
            "finite, at least 0 and not all 0",
            lambda x: (x.min(-1) >= 0) & (x.max(-1) > 0) & (x.max(-1) < math.inf),
            event_dim=1,
        ),
        "logits": Constraint(
            "free of NaN and inf, and not all -inf",
            lambda x: logic.isfinite(x.max(-1)),
            event_dim=1,
        ),
    }

    def __init__(
        self,
        probs: Values | None = None,
        logits: Values | None = None,
        validate_args: bool | None = None,
    ) -> None:
        given = self._only_one(probs=probs, logits=logits)
        (role,), (x,) = given, self._broadcast(**given)
        if not x.ndim or not x.shape[-1]:
            raise ShapeError(f"Categorical: {role} of shape {x.shape} have no axis of classes.")
        self._hold(role, x)
        super().__init__(validate_args=validate_args)
        self._hold(role, log_softmax(x) if probs is None else x / x.sum(-1, keepdims=True))

    @property
    def probs(self) -> Tensor:
        """The probabilities, which add up to 1."""
        return self._given.exp() if self._probs is None else self._probs

    @property
    def logits(self) -> Tensor:
        """Their logarithms. Given probabilities are first kept a rounding error away from 0."""
        if self._probs is None:
            return self._given
        return self._held_probs(dtypes.widened(self._probs.dtype)).log().astype(self._probs.dtype)

    @property
    def support(self) -> Constraint:
        return constraints.integer_interval(0, self.param_shape[-1] - 1)

    @property
    def mean(self) -> Tensor:
        like = self._given
        return creation.full(self.batch_shape, math.nan, dtype=like.dtype, device=like.device)

    @property
    def mode(self) -> Tensor:
        return self._given.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        given = self._given.detach()
        shape = self._extended_shape(sample_shape) + given.shape[-1:]
        logits = given if self._probs is None else given.astype(dtypes.widened(given.dtype)).log()
        return sampling.categorical(logits=broadcast_to(logits, shape))

    def log_prob(self, value: Values) -> Tensor:
        if not isinstance(value, Tensor):  # half floats cannot count every class
            value = creation.tensor(value, device=self._given.device)
        index = self._validate_sample(value).astype(dtypes.int64)[..., None]
        rank = max(index.ndim, len(self.param_shape))
        logits, index = (x.reshape(checks.padded(x.shape, rank)) for x in (self.logits, index))
        return selection.take_along_axis(logits, index)[..., 0]

    @in_float32
    def entropy(self) -> Tensor:
        return self._outcomes().entropy_terms().sum(-1)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(self.param_shape[-1], self._given, expand)

    def _outcomes(self) -> Outcomes:
        never = -math.inf if self._probs is None else 0
        return Outcomes(self.probs, self.logits, self._given == never)
