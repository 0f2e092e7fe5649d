"""Invertible maps, which turn one distribution into another."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

from singe.core import tree
from singe.core.errors import ArgumentError, ArgumentTypeError
from singe.core.ops import Shape
from singe.distributions import constraints
from singe.distributions.constraints import Constraint
from singe.distributions.values import Parameterized, float_tensors, sum_last, with_values
from singe.graph import tracing
from singe.tensor.base import Tensor
from singe.tensor.ops import conversion, creation, movement


class _Latest(NamedTuple):
    x: Tensor
    y: Tensor


class Transform(Parameterized):
    """An invertible map, which is called on a tensor.

    The built-in ones remember their latest call, so `t.inv(t(x))` is exactly `x` even where `t`
    saturates. With `cache_size=1` its gradient then goes straight to `x`, as in PyTorch.
    """

    __slots__ = ("_latest",)  # no child, so a copy or a pickle starts without it
    _latest: _Latest
    _cache_size = 0
    _always_remembers = False

    def __init__(self, cache_size: int = 0) -> None:
        if cache_size not in (0, 1):
            raise ArgumentError(
                f"{type(self).__name__}: cache_size must be 0 or 1, got {cache_size!r}."
            )
        self._cache_size = cache_size

    @property
    def domain(self) -> Constraint:
        """The constraint on its inputs."""
        return constraints.real

    @property
    def codomain(self) -> Constraint:
        """The constraint on its results."""
        return constraints.real

    @property
    def bijective(self) -> bool:
        """Whether each result comes from just one input."""
        return True

    @property
    def event_dim(self) -> int:
        """How many of the last axes it maps as a whole."""
        if self.domain.event_dim != self.codomain.event_dim:
            raise self._undefined("one event_dim, since its domain and codomain differ in theirs")
        return self.domain.event_dim

    @property
    def sign(self) -> Tensor | int:
        """1 where it is increasing, and -1 where it is decreasing."""
        raise self._undefined("sign")

    @property
    def inv(self) -> Transform:
        """The inverse transform."""
        return _Inverse(self)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        """log |dy / dx|, where `y` is the result for `x`."""
        raise self._undefined("log_abs_det_jacobian")

    def forward_shape(self, shape: Shape) -> Shape:
        """The shape of the result for an input of this shape."""
        return shape

    def inverse_shape(self, shape: Shape) -> Shape:
        """The shape of the inverse of a result of this shape."""
        return shape

    def with_cache(self, cache_size: int = 1) -> Self:
        """A copy with another `cache_size`."""
        copy = self._with()
        Transform.__init__(copy, cache_size)
        return copy

    def __call__(self, x: Tensor) -> Tensor:
        x = conversion.as_float(type(self).__name__, x)
        y = self._call(x)
        if self._cache_size:
            self._latest = _Latest(x._alias(), y._alias())
        elif self._always_remembers:
            self._latest = _Latest(x.detach(), y.detach())
        return y

    def __eq__(self, other: object) -> bool:
        pairs = tensor_pairs(self, other)
        return pairs is not None and all((a == b).all() for a, b in pairs)

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _call(self, x: Tensor) -> Tensor:
        raise self._undefined("_call")

    def _inverse(self, y: Tensor) -> Tensor:
        raise self._undefined("_inverse")

    def _inv_call(self, y: Tensor) -> Tensor:
        y = conversion.as_float(type(self).__name__, y)
        latest: _Latest | None = getattr(self, "_latest", None)
        if latest is None or y._data is not latest.y._data or y._backend is not latest.y._backend:
            return self._inverse(y)
        # A program may be run for other values of an outside `y`, and must not keep this x.
        if tracing.thread.trace is not None and not isinstance(y._backend, tracing.Trace):
            return self._inverse(y)
        if self._cache_size and y._node is latest.y._node and y.tracked:
            return latest.x._alias()
        return self._known_inverse(y, latest.x.detach())

    def _known_inverse(self, y: Tensor, x: Tensor) -> Tensor:
        """These values of the inverse, with its gradient."""
        computed = self._inverse(y)
        return with_values(
            computed, movement.broadcast_to(x, computed.shape).astype(computed.dtype)
        )

    def _expanded(self, shape: Shape) -> Transform:
        """With its tensors broadcast to that of its input, so that they stack with the base's."""
        return self


def tensor_pairs(first: Any, second: Any) -> list[tuple[Tensor, Tensor]] | None:
    """The tensors that must be equal for two transforms to be. None if anything else differs."""
    if isinstance(first, Tensor) or isinstance(second, Tensor):
        a, b = float_tensors("Transform", first=first, second=second)
        return [] if a._data is b._data else [(a, b)]
    if type(first) is not type(second) and not {type(first), type(second)} <= {int, float}:
        return None
    if isinstance(first, Transform):
        first, second = (vars(x) | {"_cache_size": 0} for x in (first, second))
    if isinstance(first, dict) and first.keys() == second.keys():
        first, second = list(first.values()), [second[key] for key in first]
    if tree.split(first) is None:
        return [] if first == second else None
    if not isinstance(first, list | tuple) or len(first) != len(second):
        return None
    parts = list(map(tensor_pairs, first, second))
    return None if any(x is None for x in parts) else [pair for x in parts for pair in x or ()]


class _Inverse(Transform):
    def __init__(self, inverse: Transform) -> None:
        self._inverted = inverse

    @property
    def domain(self) -> Constraint:
        return self._inverted.codomain

    @property
    def codomain(self) -> Constraint:
        return self._inverted.domain

    @property
    def sign(self) -> Tensor | int:
        return self._inverted.sign

    @property
    def inv(self) -> Transform:
        return self._inverted

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return -self._inverted.log_abs_det_jacobian(y, x)

    def forward_shape(self, shape: Shape) -> Shape:
        return self._inverted.inverse_shape(shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return self._inverted.forward_shape(shape)

    def with_cache(self, cache_size: int = 1) -> Self:
        return self._with(_inverted=self._inverted.with_cache(cache_size))

    def __call__(self, x: Tensor) -> Tensor:
        return self._inverted._inv_call(x)

    def __repr__(self) -> str:
        return f"{self._inverted!r}.inv"

    def _call(self, x: Tensor) -> Tensor:
        return self._inverted._inverse(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self._inverted._call(y)

    def _expanded(self, shape: Shape) -> Transform:
        return self._inverted._expanded(self.forward_shape(shape)).inv


class ComposeTransform(Transform):
    """The transforms in `parts`, one after another."""

    def __init__(self, parts: Sequence[Transform], cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.parts = listed(type(self).__name__, parts)
        if cache_size:
            self.parts = [part.with_cache(cache_size) for part in self.parts]

    @property
    def event_dim(self) -> int:
        return max((part.event_dim for part in self.parts), default=0)

    @property
    def domain(self) -> Constraint:
        return self._of_events(self.parts[0].domain if self.parts else constraints.real)

    @property
    def codomain(self) -> Constraint:
        return self._of_events(self.parts[-1].codomain if self.parts else constraints.real)

    @property
    def bijective(self) -> bool:
        return all(part.bijective for part in self.parts)

    @property
    def sign(self) -> Tensor | int:
        sign: Tensor | int = 1
        for part in self.parts:
            sign = sign * part.sign
        return sign

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        total = sum_last(creation.zeros_like(x), self.event_dim)
        for number, part in enumerate(self.parts, 1):
            result = y if number == len(self.parts) else part._call(x)
            term = part.log_abs_det_jacobian(x, result)
            total, x = total + sum_last(term, self.event_dim - part.event_dim), result
        return total

    def forward_shape(self, shape: Shape) -> Shape:
        return functools.reduce(lambda shape, part: part.forward_shape(shape), self.parts, shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        parts = reversed(self.parts)
        return functools.reduce(lambda shape, part: part.inverse_shape(shape), parts, shape)

    def with_cache(self, cache_size: int = 1) -> Self:
        parts = [part.with_cache(cache_size) for part in self.parts]
        return self._with(parts=parts, _cache_size=cache_size)

    def __call__(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, part: part(x), self.parts, x)

    def __repr__(self) -> str:
        return f"ComposeTransform({list(self.parts)})"

    def _call(self, x: Tensor) -> Tensor:
        return functools.reduce(lambda x, part: part._call(x), self.parts, x)

    def _inverse(self, y: Tensor) -> Tensor:
        return functools.reduce(lambda y, part: part._inverse(y), reversed(self.parts), y)

    def _inv_call(self, y: Tensor) -> Tensor:
        return functools.reduce(lambda y, part: part._inv_call(y), reversed(self.parts), y)

    def _expanded(self, shape: Shape) -> Self:
        parts = []
        for part in self.parts:
            parts.append(part._expanded(shape))
            shape = part.forward_shape(shape)
        return self._with(parts=parts)

    def _of_events(self, constraint: Constraint) -> Constraint:
        return constraints.independent(constraint, self.event_dim - constraint.event_dim)


def listed(name: str, transforms: object) -> list[Transform]:
    given: list[Any] = list(transforms) if isinstance(transforms, list | tuple) else [transforms]
    if strangers := [x for x in given if not isinstance(x, Transform)]:
        raise ArgumentTypeError(
            f"{name}: expected a list of transforms, such as [ExpTransform()], got "
            f"{strangers[0]!r:.60}."
        )
    return given
