"""The base class of distributions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

from singe.core import tree
from singe.core.backend import Array
from singe.core.errors import ArgumentError, ArgumentTypeError, ShapeError
from singe.core.ops import Shape
from singe.distributions import constraints
from singe.distributions.constraints import Constraint
from singe.distributions.values import Parameterized, float_tensors, in_float64
from singe.tensor import checks
from singe.tensor.base import Tensor
from singe.tensor.ops import creation, movement
from singe.tensor.ops.creation import ShapeLike

Values: TypeAlias = "Tensor | float | Array | Sequence[Any]"


class Distribution(Parameterized):
    """A batch of distributions. Its draws have the shape (*batch_shape, *event_shape).

    With `validate_args`, which is the default, a bad parameter or a value outside the support
    raises, compiled or not. A quantity without a formula raises `NotImplementedError`.
    """

    _validate_args = True

    def __init__(
        self,
        batch_shape: ShapeLike | None = None,
        event_shape: ShapeLike = (),
        validate_args: bool | None = None,
    ) -> None:
        name = type(self).__name__
        # Shapes that follow from the parameters stay right when `vmap` or `scan` stacks those.
        if batch_shape is not None:
            self._batch_shape = checks.sizes(name, batch_shape)
        if event_shape := checks.sizes(name, event_shape):
            self._event_shape = event_shape
        self._validate_args = self._wants_validation(validate_args)
        if self._validate_args:
            for role, _, x, constraint in self._parameters():
                constraint._require(name, role, x)

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Set what `validate_args=None` means. Functions that are already compiled don't change."""
        Distribution._validate_args = _flag("set_default_validate_args", value)

    @property
    def arg_constraints(self) -> Mapping[str, Constraint]:
        """The constraint on each parameter, by its name."""
        return {}

    @property
    def support(self) -> Constraint:
        """The constraint on its values."""
        return constraints.independent(constraints.real, len(self.event_shape))

    @property
    def has_rsample(self) -> bool:
        """Whether it has `rsample`."""
        return type(self).rsample is not Distribution.rsample

    @property
    def has_enumerate_support(self) -> bool:
        """Whether it has `enumerate_support`."""
        return type(self).enumerate_support is not Distribution.enumerate_support

    @property
    def batch_shape(self) -> Shape:
        """The axes along which it holds separate distributions."""
        if "_batch_shape" in vars(self):
            return self._batch_shape
        shapes = (x.shape[: x.ndim - own.event_dim] for *_, x, own in self._parameters())
        return next(shapes, ())

    @property
    def event_shape(self) -> Shape:
        """The shape of one value."""
        return self._event_shape if "_event_shape" in vars(self) else ()

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._undefined("mean")

    @property
    def mode(self) -> Tensor:
        """The most probable value."""
        raise self._undefined("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._undefined("variance")

    @property
    @in_float64  # the variance may be out of float32's range where its root is not
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """Untracked draws of shape (*sample_shape, *batch_shape, *event_shape)."""
        return self.rsample(sample_shape).detach()

    def rsample(self, sample_shape: ShapeLike = ()) -> Tensor:
        """As `sample`, with gradients for the parameters."""
        raise self._undefined("draws with gradients (rsample)")

    def log_prob(self, value: Values) -> Tensor:
        """The logarithm of the density or the probability of each value."""
        raise self._undefined("log_prob")

    def cdf(self, value: Values) -> Tensor:
        """The probability of a draw of at most each value."""
        raise self._undefined("cdf")

    def icdf(self, value: Values) -> Tensor:
        """The inverse of `cdf`."""
        raise self._undefined("icdf")

    def entropy(self) -> Tensor:
        """The entropy in nats, of shape `batch_shape`."""
        raise self._undefined("entropy")

    def perplexity(self) -> Tensor:
        """exp(entropy)."""
        return self.entropy().exp()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value along a first axis. Without `expand`, the batch axes have size 1."""
        raise self._undefined("enumerate_support")

    def expand(self, batch_shape: ShapeLike) -> Self:
        """The same distributions, broadcast to a larger batch."""
        shape = self._larger_batch(batch_shape)
        changes: dict[str, Any] = {"_batch_shape": shape} if "_batch_shape" in vars(self) else {}
        for _, attribute, x, constraint in self._parameters():
            trailing = x.shape[x.ndim - constraint.event_dim :]
            changes[attribute] = movement.broadcast_to(x, shape + trailing)
        return self._with(**changes)

    def __repr__(self) -> str:
        parts = (f"{role}: {x.dtype}{list(x.shape)}" for role, _, x, _ in self._parameters())
        return f"{type(self).__name__}({', '.join(parts)})"

    def _parameters(self) -> Iterator[tuple[str, str, Tensor, Constraint]]:
        """The name, attribute, values and constraint of each that it holds and doesn't compute."""
        for role, constraint in self.arg_constraints.items():
            for attribute in (role, f"_{role}"):
                if isinstance(x := vars(self).get(attribute), Tensor):
                    yield role, attribute, x, constraint

    def _wants_validation(self, validate_args: bool | None) -> bool:
        if validate_args is None:
            return Distribution._validate_args
        return _flag(type(self).__name__, validate_args)

    def _broadcast(self, **given: Any) -> list[Tensor]:
        """The parameters as float tensors of one shape."""
        name, shape = type(self).__name__, tuple[int, ...]()
        tensors = float_tensors(name, **given)
        for x in tensors:
            shape = checks.broadcast(name, shape, x.shape)
        return [movement.broadcast_to(x, shape) for x in tensors]

    def _only_one(self, **choices: Any) -> dict[str, Any]:
        """The one of several ways to give a parameter that was taken."""
        given = {role: x for role, x in choices.items() if x is not None}
        if len(given) != 1:
            raise ArgumentError(
                f"{type(self).__name__}: give exactly one of {', '.join(choices)}, got "
                f"{' and '.join(given) or 'none'}."
            )
        return given

    def _larger_batch(self, batch_shape: ShapeLike) -> Shape:
        name = f"{type(self).__name__}.expand"
        shape = checks.sizes(name, batch_shape)
        if not checks.broadcasts_to(self.batch_shape, shape):
            raise ShapeError(
                f"{name}: batch_shape {self.batch_shape} doesn't broadcast to {shape}."
            )
        return shape

    def _extended_shape(self, sample_shape: ShapeLike = ()) -> Shape:
        sizes = checks.sizes(f"{type(self).__name__}.sample", sample_shape)
        return sizes + self.batch_shape + self.event_shape

    def _validate_sample(self, value: Values, method: str = "log_prob") -> Tensor:
        """The value as a tensor of floats, or of ints if it is one and the support is discrete."""
        name, event, support = f"{type(self).__name__}.{method}", self.event_shape, self.support
        if not (isinstance(value, Tensor) and value.dtype.is_int and support.is_discrete):
            value = self._as_floats(name, value)
        if value.ndim < len(event) or value.shape[value.ndim - len(event) :] != event:
            raise ShapeError(
                f"{name}: the value's shape {value.shape} must end with event_shape {event}."
            )
        return self._within(name, value, support)

    def _probability(self, value: Values) -> Tensor:
        name = f"{type(self).__name__}.icdf"
        return self._within(name, self._as_floats(name, value), constraints.unit_interval)

    def _as_floats(self, name: str, value: Values) -> Tensor:
        like = next((x for _, x in tree.walk(self) if isinstance(x, Tensor)), 0.0)
        return float_tensors(name, value=value, like=like)[0]

    def _within(self, name: str, value: Tensor, allowed: Constraint) -> Tensor:
        checks.broadcast(name, value.shape, self.batch_shape + self.event_shape)
        if self._validate_args:
            allowed._require(name, "the value", value)
        return value

    def _enumerated(self, count: int, like: Tensor, expand: bool) -> Tensor:
        values = creation.positions((count, *[1] * len(self.batch_shape)), like.device)
        return movement.broadcast_to(values, (count, *self.batch_shape)) if expand else values


def _flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ArgumentTypeError(f"{name}: validate_args must be True or False, got {value!r:.60}.")
    return value
