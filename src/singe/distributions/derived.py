"""Distributions that are made from another."""

from __future__ import annotations

from typing import Self

from singe.core.errors import ArgumentTypeError, ShapeError
from singe.core.ops import Shape
from singe.distributions import constraints
from singe.distributions.base import Distribution, Values
from singe.distributions.constraints import Constraint
from singe.distributions.transform_base import ComposeTransform, Transform, listed
from singe.distributions.values import sum_last
from singe.graph.free_sizes import same
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import logic
from singe.tensor.ops.creation import ShapeLike


def require_distributions(name: str, *values: object) -> None:
    for value in values:
        if not isinstance(value, Distribution):
            raise ArgumentTypeError(
                f"{name}: expected one of singe's distributions, got {type(value).__name__}."
            )


class Independent(Distribution):
    """The base distribution, with its last `reinterpreted_batch_ndims` batch axes as one event.

    `log_prob` and `entropy` sum over those axes.
    """

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: bool | None = None,
    ) -> None:
        name = type(self).__name__
        require_distributions(name, base_distribution)
        count = checks.integer(name, "reinterpreted_batch_ndims", reinterpreted_batch_ndims, 0)
        if count > len(base_distribution.batch_shape):
            raise ShapeError(
                f"{name}: cannot take {count} axes of batch_shape {base_distribution.batch_shape}."
            )
        self.base_dist, self.reinterpreted_batch_ndims = base_distribution, count
        super().__init__(validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        shape = self.base_dist.batch_shape
        return shape[: len(shape) - self.reinterpreted_batch_ndims]

    @property
    def event_shape(self) -> Shape:
        return self.base_dist.batch_shape[len(self.batch_shape) :] + self.base_dist.event_shape

    @property
    def support(self) -> Constraint:
        return constraints.independent(self.base_dist.support, self.reinterpreted_batch_ndims)

    @property
    def has_rsample(self) -> bool:
        return self.base_dist.has_rsample

    @property
    def has_enumerate_support(self) -> bool:
        return self.base_dist.has_enumerate_support and not self.reinterpreted_batch_ndims

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    @property
    def stddev(self) -> Tensor:
        return self.base_dist.stddev

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Values) -> Tensor:
        return sum_last(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return sum_last(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            return super().enumerate_support(expand)
        return self.base_dist.enumerate_support(expand)

    def expand(self, batch_shape: ShapeLike) -> Self:
        shape = self._larger_batch(batch_shape) + self.event_shape[: self.reinterpreted_batch_ndims]
        return self._with(base_dist=self.base_dist.expand(shape))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r}, {self.reinterpreted_batch_ndims})"


class TransformedDistribution(Distribution):
    """The distribution of the base's draws after a transform, or after a list of them in turn."""

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | list[Transform],
        validate_args: bool | None = None,
    ) -> None:
        name, base = type(self).__name__, base_distribution
        require_distributions(name, base)
        whole = ComposeTransform(listed(name, transforms))
        shape = whole.inverse_shape(whole.forward_shape(base.batch_shape + base.event_shape))
        if whole.event_dim > len(shape):
            raise ShapeError(
                f"{name}: draws of shape {shape} have too few axes for event_dim={whole.event_dim}."
            )
        batch = shape[: len(shape) - len(base.event_shape)]
        if shape[len(batch) :] != base.event_shape:
            raise ShapeError(
                f"{name}: a transform of shape {shape} would broadcast the base's event_shape "
                f"{base.event_shape}."
            )
        base = base if same(batch, base.batch_shape) else base.expand(batch)
        joined = whole.event_dim - len(base.event_shape)
        self.base_dist = Independent(base, joined) if joined > 0 else base
        self.transforms = whole._expanded(shape).parts
        super().__init__(validate_args=validate_args)

    @property
    def batch_shape(self) -> Shape:
        return self.base_dist.batch_shape

    @property
    def event_shape(self) -> Shape:
        shape = self._whole.forward_shape(self.batch_shape + self.base_dist.event_shape)
        return shape[len(self.batch_shape) :]

    @property
    def support(self) -> Constraint:
        if not self.transforms:
            return self.base_dist.support
        last = self.transforms[-1].codomain
        return constraints.independent(last, len(self.base_dist.event_shape) - last.event_dim)

    @property
    def has_rsample(self) -> bool:
        return self.base_dist.has_rsample

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._whole(self.base_dist.sample(sample_shape)).detach()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        return self._whole(self.base_dist.rsample(sample_shape))

    def log_prob(self, value: Values) -> Tensor:
        *steps, x = self._preimages(value, "log_prob")
        total, event_dim = self.base_dist.log_prob(x), len(self.base_dist.event_shape)
        for transform, y in zip(self.transforms, reversed(steps), strict=True):
            term = transform.log_abs_det_jacobian(x, y)
            total, x = total - sum_last(term, event_dim - transform.event_dim), y
        return total

    def cdf(self, value: Values) -> Tensor:
        return self._mirrored(self.base_dist.cdf(self._preimages(value, "cdf")[-1]))

    def icdf(self, value: Values) -> Tensor:
        return self._whole(self.base_dist.icdf(self._mirrored(self._probability(value))))

    def expand(self, batch_shape: ShapeLike) -> Self:
        base = self.base_dist.expand(self._larger_batch(batch_shape))
        transforms = self._whole._expanded(base.batch_shape + base.event_shape).parts
        return self._with(base_dist=base, transforms=transforms)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist!r}, {list(self.transforms)})"

    @property
    def _whole(self) -> ComposeTransform:
        return ComposeTransform(self.transforms)

    def _preimages(self, value: Values, method: str) -> list[Tensor]:
        """The value, and what each transform, from the last, was given."""
        steps = [self._validate_sample(value, method)]
        for transform in reversed(self.transforms):
            steps.append(transform.inv(steps[-1]))
            is_covered = len(steps) == 2 and not isinstance(transform, ComposeTransform)
            if self._validate_args and not is_covered:
                reachable = Constraint(
                    f"a possible result of {transform!r}", constraints.real.check
                )
                reachable._require(f"{type(self).__name__}.{method}", "the value", steps[-1])
        return steps

    def _mirrored(self, chance: Tensor) -> Tensor:
        """A decreasing transform swaps the tails."""
        sign = self._whole.sign
        if isinstance(sign, Tensor):
            return logic.where(sign < 0, 1 - chance, chance)
        return 1 - chance if sign < 0 else chance
